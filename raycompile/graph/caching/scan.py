"""What ``registered.py`` finds in this process, kept for the length of one compilation."""

import functools
from collections.abc import Mapping
from typing import Any

from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.graph import op_templates
from raycompile.graph.caching import registered
from raycompile.graph.caching.fingerprint import Fingerprint, fingerprint
from raycompile.graph.caching.registered import Addition, holds_users_code
from raycompile.system import digests


class Scan(FeatureState):
    """A hit looks up three entries, and a scan takes tens of milliseconds. Each lowering has a new scan."""

    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self._table: Mapping[Any, object] | None = None
        self._of_table: tuple[object, ...] = ()

    def of_decompositions(self, table: Mapping[Any, object]) -> tuple[object, ...]:
        """A digest of their names, and fingerprints of the user's own."""
        if table != self._table:
            standard = {it: how for it, how in table.items() if not registered.is_users_operator(it)}
            own = [
                Addition(f"decomposition {it}", how) for it, how in standard.items() if holds_users_code(how)
            ]
            own.sort(key=lambda addition: addition.place)
            self._of_table = digests.short(registered.by_name(table)), registered.covered_fingerprints(own)
            self._table = dict(table)
        return self._of_table

    @functools.cached_property
    def additions(self) -> list[Addition]:
        return registered.find()

    @functools.cached_property
    def fingerprints(self) -> list[tuple[str, Fingerprint]]:
        return [(it.place, fingerprint(it.code)) for it in self.additions]

    @functools.cached_property
    def code(self) -> object:
        """All of the compiler's code that torch's key lacks, as far as fingerprints cover it."""
        # torch's key has the uuid() of a pass, which vouches for whatever the fingerprint cannot cover.
        passes = [(it.place, fingerprint(it.code).digest) for it in registered.in_options()]
        names = digests.short((registered.lowerings_by_name(), registered.renamed_functions()))
        return passes, names, self.fingerprints, registered.replaced_kernels(), op_templates.capture()


def additions(compilation: Compilation) -> list[Addition]:
    """The code that others have added to the compiler."""
    return compilation.state(Scan).additions or registered.in_options()
