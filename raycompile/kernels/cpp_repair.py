"""A hook that builds a C++ library again if its file is damaged or does not load."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.futures import build_or_count
from raycompile.jobs import archive
from raycompile.jobs.protocol import Priority
from raycompile.kernels import cpp_jobs
from raycompile.report.counters import counters
from raycompile.system import elf
from raycompile.torch_api.hook import Hook

_REPAIR_WAIT_S = 600.0  # As long as Inductor waits for its own locks.


class Library(NamedTuple):
    path: str
    lock_path: str
    builders: Sequence[Any]

    build_here: Callable[[], None]
    """Builds whatever is missing."""

    def remove(self) -> None:
        for builder in self.builders:
            Path(builder.get_target_file_path()).unlink(missing_ok=True)


about_to_load: contextvars.ContextVar[Library | None] = contextvars.ContextVar(
    "raycompile_library", default=None
)


def _load(original: Callable[..., Any], cls: Any, path: str, key: str) -> Any:
    """Stock trusts any file that exists. We replace one that does not load, in the store too."""
    compilation, library = context.current(), about_to_load.get()
    if compilation is None or compilation.is_serial or library is None or library.path != path:
        return original(cls, path, key)

    def load() -> Any:
        return original(cls, _if_whole(path), key)

    try:
        return load()
    except (ImportError, OSError) as error:
        counters.warn_once("did_not_load", f"building a library again, because it does not load: {error}")
    # Ranks that share a cache folder all meet the same file, and one of them repairs it.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(TimeoutError):  # That rank is stuck, so this one repairs the file too.
            stack.enter_context(FileLock(f"{path}.repair", timeout=_REPAIR_WAIT_S))
        with contextlib.suppress(ImportError, OSError):
            return load()
        return _repair(compilation, library, load)


def _repair(compilation: Compilation, library: Library, load: Callable[[], Any]) -> Any:
    job, destination = cpp_jobs.job(library.builders)
    destination = replace(destination, inductor_lock=library.lock_path)
    library.remove()
    build_or_count(
        compilation, lambda: compilation.builds.submit(job, destination, Priority.AWAITED, False, afresh=True)
    )
    library.build_here()
    try:
        loaded = load()
    except (ImportError, OSError) as error:
        compilation.warn_or_raise_on_fallback(
            "did_not_load", f"what the cluster builds for {job.name} does not load: {error}"
        )
        counters.add_local("did_not_load")
        library.remove()
        library.build_here()
        loaded = load()
    with contextlib.suppress(OSError):
        files = {name: Path(destination.folder, local).read_bytes() for name, local in destination.names}
        compilation.store.put("kernels", job.key, archive.pack(files), replace=True)
    return loaded


def _if_whole(path: str) -> str:
    """Loading a library that was cut short ends the process."""
    with open(path, "rb") as file:
        if elf.is_cut_short(file):
            raise OSError(f"{path} is cut short")
    return path


HOOKS = [Hook("torch._inductor.codecache:CppCodeCache._load_library", ("cls", "path", "key"), _load)]
