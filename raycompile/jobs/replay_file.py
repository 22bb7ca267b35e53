"""A failed job on disk, for ``raycompile replay``.

A later release must load it. So all that is known of earlier layouts is here, and is applied as a file loads.
"""

import io
import pickle
import re
from dataclasses import replace
from pathlib import Path

from raycompile._version import __version__
from raycompile.jobs.job import Job

_MAGIC = b"raycompile job "

_MOVED_CLASSES = {("raycompile.jobs.toolchain", "Places"): ("raycompile.jobs.places", "Places")}
"""By the module and name that a saved job may have for a class: where that class is now."""

_RETIRED_FACTS = ("path ",)
"""The starts of the names of facts that no machine answers any more. A replay does not check them."""


class NotAJobError(Exception):
    """The file is not a saved job that this release can load."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(*_MOVED_CLASSES.get((module, name), (module, name)))


def save(job: Job, parent: Path) -> tuple[Path, Path]:
    """Write the job, and its source in readable form. Returns both paths."""
    folder = parent / job.key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    sources = {folder / re.sub(r"[^\w.]", "_", name)[-200:]: text for name, text in job.build.sources.items()}
    for path, text in sources.items():
        path.write_text(text, encoding="utf-8")
    file = folder / "kernel.job"
    file.write_bytes(_MAGIC + __version__.encode() + b"\n" + pickle.dumps(job))
    return file, next(iter(sources))


def load(file: Path) -> Job:
    heading, _, body = file.read_bytes().partition(b"\n")
    if not heading.startswith(_MAGIC):
        raise NotAJobError(f"{file} is not a saved job. Those are named kernel.job.")
    version = heading.removeprefix(_MAGIC).decode(errors="replace")
    if _numbers(version) > _numbers(__version__):
        raise NotAJobError(f"{file} needs raycompile {version} or later, and this is {__version__}.")
    try:
        job: Job = _Unpickler(io.BytesIO(body)).load()
        facts = tuple(fact for fact in job.toolchain.facts if not fact[0].startswith(_RETIRED_FACTS))
    except Exception as error:  # Damage to a pickle can raise anything.
        raise NotAJobError(f"{file} is damaged: {error}") from error
    return replace(job, toolchain=replace(job.toolchain, facts=facts))


def _numbers(version: str) -> list[int]:
    """The major, minor and patch numbers."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
