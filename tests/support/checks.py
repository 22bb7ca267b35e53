import re

import raycompile


def assert_all_built_by_actors(at_least=1):
    stats = raycompile.stats()
    assert stats.compiled_remote >= at_least, stats
    assert (stats.compiled_local, stats.fallback_reasons) == (0, {}), stats


def comparable(code):
    """Generated code, without the comments that differ from one compile to the next."""
    return re.sub(r"(?m)^# (AOT ID|kernel path).*", "", code)
