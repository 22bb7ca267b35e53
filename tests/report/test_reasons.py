"""Each reason has a sentence, and a row in the docs."""

import re
from pathlib import Path

import pytest

import raycompile
from raycompile.report.counters import FALLBACK, WHOLE
from raycompile.report.reasons import SENTENCES

PACKAGE = Path(raycompile.__file__).parent
SOURCE = "".join(it.read_text() for it in PACKAGE.rglob("*.py") if it.name != "reasons.py")
DOCS = "".join(it.read_text() for it in (PACKAGE.parent / "docs").glob("*.md"))
EXPLAINED = {name for sentences in SENTENCES.values() for name in sentences}


@pytest.mark.parametrize(
    ("prefix", "calls"),
    [
        (FALLBACK, "add_reason|add_local|FallbackCause|CompileHereError|BuildInProcessError|NoKeyError"),
        (WHOLE, "add_whole_graph|LeaveWholeError"),
    ],
)
def test_each_reason_that_is_counted_has_a_sentence(prefix, calls):
    counted = set(re.findall(rf'(?:{calls})\(\s*"(\w+)"', SOURCE))
    assert len(counted) > 8
    assert counted - SENTENCES[prefix].keys() == set()


def test_each_sentence_is_for_a_reason_that_is_counted_and_documented():
    assert {it for it in EXPLAINED if not re.search(rf'"{it}[":]', SOURCE)} == set()
    assert {it for it in EXPLAINED if not re.search(rf"`{it}[`:]", DOCS)} == set()
