"""A call of ``triton.compile``, and the toolchain that it would use.

This imports nothing of Inductor, and Triton only late: a host that compiles for the CPU may lack it.
"""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raycompile.jobs import environment
from raycompile.jobs.archive import Destination
from raycompile.jobs.facts import content_fact
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.triton_hash import triton_hash

BACKENDS = ("cuda", "hip")
_FACTS = ("torch", "torch build", "triton", "triton build")


def toolchain() -> Toolchain:
    from triton.compiler import compiler

    env = environment.travelling("triton", os.environ)
    env |= {
        name: os.environ[name] for name in compiler.get_cache_invalidating_env_vars() if name in os.environ
    }
    return _toolchain(tuple(env.items()))


@functools.lru_cache(8)
def _toolchain(env: tuple[tuple[str, str], ...]) -> Toolchain:
    places = Places.here()
    portable = {name: places.shorten(value) if name.endswith("_PATH") else value for name, value in env}
    # Triton reads this one only as it is imported, so each job carries the value that is in force.
    portable.pop("PTXAS_OPTIONS", None)
    paths = [value for name, value in portable.items() if name.endswith("_PATH") and os.path.isabs(value)]
    return Toolchain.describe("triton", [*_FACTS, *map(content_fact, sorted(paths))], portable, places)


def is_being_debugged() -> bool:
    """The user has asked Triton for dumps, overrides or hooks, which act in the process that builds."""
    from triton import knobs

    compilation = knobs.compilation
    return bool(
        compilation.always_compile
        or compilation.dump_ir
        or compilation.override
        or compilation.use_ir_loc
        or knobs.runtime.add_stages_inspection_hook
        or os.environ.get("MLIR_ENABLE_DUMP", "0") != "0"
        or os.environ.get("LLVM_IR_ENABLE_DUMP", "0") != "0"
    )


@dataclass(frozen=True)
class CompileCall:
    """The arguments of one ``triton.compile``."""

    source: Any
    target: Any
    options: Mapping[str, Any]

    @functools.cached_property
    def hash(self) -> str:
        return triton_hash(self.source, self.target, self.options)

    @functools.cached_property
    def _manager(self) -> Any:
        from triton.runtime import cache

        return cache.get_cache_manager(self.hash)

    @property
    def _group(self) -> str:
        return f"{self.source.name[:150]}.json"

    def cached_files(self) -> dict[str, Path]:
        """Empty unless Triton's cache has the build."""
        files = self._manager.get_group(self._group) or {}
        return {name: Path(path) for name, path in files.items()} if self._group in files else {}

    def is_cached(self) -> bool:
        return bool(self.cached_files())

    def destination(self) -> Destination:
        from triton import knobs
        from triton.runtime import cache

        folder = os.path.abspath(os.path.join(knobs.cache.dir, cache._base32(self.hash)))
        return Destination(folder, triton_index=f"__grp__{self._group}")

    def adopt(self) -> None:
        """Hand installed files to a cache manager of the user's own, which looks elsewhere."""
        from triton.runtime import cache

        files = cache.FileCacheManager(cache._base32(self.hash)).get_group(self._group) or {}
        group = {name: self._manager.put(Path(path).read_bytes(), name) for name, path in files.items()}
        if group:
            self._manager.put_group(self._group, group)

    def options_to_send(self) -> dict[str, Any]:
        from triton.compiler import compiler

        parsed = compiler.make_backend(self.target).parse_options(dict(self.options))
        options = {"ptx_options": getattr(parsed, "ptx_options", None), **self.options}
        if options["ptx_options"] is None:
            del options["ptx_options"]
        return options
