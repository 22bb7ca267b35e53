import difflib
import re

import raycompile


def assert_all_built_by_actors(at_least=1, graphs_may_stay_for=()):
    """A graph may stay in the driver for its timings, as on the CPU. Its kernels are still the actors'."""
    stats = raycompile.stats()
    assert stats.compiled_remote >= at_least, stats
    assert stats.compiled_local == 0, stats
    assert stats.fallback_reasons.keys() <= {"graph_needs_timings", *graphs_may_stay_for}, stats


def comparable(code):
    """Generated code, without the numbers and paths that differ from one compile to the next."""
    comments = r"(?m)^# (AOT ID|kernel path|Original path).*|constant_args_idx: \d+"
    return re.sub(rf"{comments}|filename=os.path.join\(cache_dir.*", "", code)


def assert_same_code(ours, stocks):
    """Each is a list of generated modules."""
    lines = (comparable("".join(it)).splitlines() for it in (stocks, ours))
    difference = "\n".join(difflib.unified_diff(*lines, n=0))
    assert stocks
    assert not difference, difference
