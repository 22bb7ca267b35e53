"""The counters of all the processes that one ``raycompile run`` has started on this machine."""

import atexit
import contextlib
import json
import os
from collections import Counter
from pathlib import Path

from raycompile.report.counters import FALLBACK, MISS, counters
from raycompile.settings import SUMMARY_VARIABLE


@atexit.register
def save() -> None:
    """Also call this after each compile, since a worker may be killed."""
    if (folder := os.environ.get(SUMMARY_VARIABLE)) and (totals := counters.totals()):
        with contextlib.suppress(OSError):  # The command has ended, or this is another machine.
            partial = Path(folder, f"{os.getpid()}.partial")
            partial.write_text(json.dumps(totals))
            partial.replace(partial.with_suffix(".json"))


def summary(folder: str) -> str:
    each = [Counter[str](json.loads(file.read_text())) for file in Path(folder).glob("*.json")]
    if not each:
        return "raycompile: nothing was compiled with Inductor or Triton on this machine"
    total = sum(each, Counter[str]())
    lines = [
        f"raycompile: {len(each)} process{'es' * (len(each) > 1)} compiled",
        f"  kernels: {total['compiled_remote']} built by actors, {total['compiled_local']} built here, "
        f"{total['cache_hits']} from the store, {total['deduplicated']} shared",
        f"  graphs: {total['graphs_remote']} compiled by actors, "
        f"{total['graph_cache_hits']} entries from the store",
    ]
    for label, prefix in (("the store missed", MISS), ("fallbacks", FALLBACK)):
        if reasons := [
            f"{it.removeprefix(prefix)} {total[it]}" for it in sorted(total) if it.startswith(prefix)
        ]:
            lines.append(f"  {label}: {', '.join(reasons)}")
    return "\n".join(lines)
