"""The digest of a user's code."""

import subprocess
import sys

import pytest

from raycompile.graph.caching.fingerprint import fingerprint
from tests.support.users import module

# Each defines `f`, and has one place that an edit fills in.
EDITS = {
    "constant": "def f(x): return x * %s",
    "default": "def f(x, *, scale=%s): return x * scale",
    "global": "SCALE = %s\ndef f(x): return x * SCALE",
    "closure": "f = (lambda scale: lambda x: x * scale)(%s)",
    "helper": "def g(x): return [it * %s for it in x]\ndef f(x): return g(x)",
    "recursion": "def g(x): return f(x - %s)\ndef f(x): return g(x)",
    "cached helper": "import functools\n@functools.cache\ndef g(): return %s\ndef f(x): return g()",
    "partial": "import functools\nf = functools.partial(pow, exp=%s)",
    "attribute": "class C:\n def __call__(self): return self.n\nf = C(); f.n = {'a': [%s]}",
    "slot": "class C:\n __slots__ = ('n',)\nc = C(); c.n = %s\ndef f(): return c.n",
    "base class": "class B:\n def m(self): return %s\nclass C(B): pass\nf = C().m",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C:\n n: int\nc = C(%s)\nf = lambda: c",
    "module": "import types\nlib = types.ModuleType('lib'); lib.SCALE = %s\ndef f(): return lib.SCALE",
    "set": "import torch\nOPS = {'a', 'b', torch.ops.aten.sin.default, %s}\ndef f(x): return x in OPS",
    "tensor": "import torch\nT = torch.tensor([%s])\ndef f(x): return x * T",
    "array": "import numpy\nT = numpy.array([%s])\ndef f(x): return x * T",
}


@pytest.mark.parametrize("source", EDITS.values(), ids=EDITS)
def test_an_edit_changes_it_and_a_move_does_not(source):
    first, moved, edited = (
        fingerprint(module(text).f) for text in (source % 4, "\n\n" + source % 4, source % 5)
    )
    assert first == moved
    assert first.digest != edited.digest
    assert first.unknown is None


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import os\ndef f(): return os.environ['SCALE']", "environ"),
        ("def f(): return open('scale').read()", "open"),
        ("def f():\n import settings\n return settings.SCALE", "the module 'settings'"),
        ("import threading\nLOCK = threading.Lock()\ndef f(): return LOCK", "_thread.lock"),
        ("import torch\nT = torch.zeros(10**5)\ndef f(): return T", "a tensor's content"),
        ("T = [[n] for n in range(10**5)]\ndef f(): return T", "more than 20,000 values"),
    ],
)
def test_what_it_cannot_cover_is_named(source, words):
    assert words in fingerprint(module(source).f).unknown


def test_it_is_the_same_in_another_process():
    script = "from tests.graph.caching.test_fingerprint import *\n"
    script += "print([fingerprint(module(source % 4).f).digest for source in EDITS.values()])"
    here = [fingerprint(module(source % 4).f).digest for source in EDITS.values()]
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(here)
