"""A failed job on disk, for ``raycompile replay``."""

import pickle
import re
from pathlib import Path

from raycompile._version import __version__
from raycompile.jobs.job import Job

_MAGIC = b"raycompile job "


class NotAJobError(Exception):
    """The file is not a saved job that this release can load."""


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
    if (version := heading.removeprefix(_MAGIC).decode(errors="replace")) != __version__:
        raise NotAJobError(f"{file} needs raycompile {version}, and this is {__version__}.")
    try:
        job: Job = pickle.loads(body)
    except Exception as error:  # Damage to a pickle can raise anything.
        raise NotAJobError(f"{file} is damaged: {error}") from error
    return job
