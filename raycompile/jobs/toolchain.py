"""What a machine must have to build a job as its asker would, and how each machine finds its own copy."""

import functools
import hashlib
import importlib.util
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

_MISSING = "none"
_MOST_FILES_LISTED = 20_000


class MismatchError(Exception):
    """This machine lacks the toolchain that a job asks for."""


@dataclass(frozen=True)
class Places:
    """Where one machine keeps the things that a job names. Empty where it has none."""

    torch: str
    triton: str
    python_include: str
    python_lib: str
    compiler: str

    @staticmethod
    def here(compiler: str = "") -> "Places":
        return Places(
            torch=_package_folder("torch"),
            triton=_package_folder("triton"),
            python_include=sysconfig.get_path("include"),
            python_lib=sysconfig.get_config_var("LIBDIR") or "",
            compiler=shutil.which(compiler) or "",
        )

    def shorten(self, path: str) -> str:
        """``path``, written so that it means the same on any machine, if it lies in one of these places."""
        for name in ("torch", "triton", "python_include"):
            folder = getattr(self, name)
            if folder and (path + "/").startswith(folder + "/"):
                return f"@{name}@{path[len(folder) :]}"
        return "@python_lib@" if path == self.python_lib else path

    def expand(self, text: str) -> str:
        return re.sub(r"@(torch|triton|python_include|python_lib)@", lambda m: getattr(self, m[1]), text)


@dataclass(frozen=True)
class Toolchain:
    kind: str
    """``triton``, ``cpp`` or ``tuning``."""

    facts: tuple[tuple[str, str], ...]
    """The answers that the asker's machine gave to ``_probe``. A worker must give the same."""

    env: tuple[tuple[str, str], ...]
    """The asker's environment variables that affect a build."""

    asker: Places
    """Where the asker has all this. A worker that lacks its own copy looks there too."""

    memory: int = 0
    """The bytes that a worker reserves from Ray for such builds."""

    @staticmethod
    def describe(kind: str, facts: Iterable[str], env: Mapping[str, str], places: Places) -> "Toolchain":
        answers = tuple((name, _probe(name, places)) for name in facts)
        return Toolchain(kind, answers, tuple(sorted(env.items())), places)

    def key(self, *content: object) -> str:
        """The key of a job: the same on every machine whose toolchain matches."""
        return hashlib.sha256(repr((self.kind, self.facts, self.env, content)).encode()).hexdigest()

    def locate(self) -> Places:
        """This machine's copy of the toolchain."""
        own = Places.here(os.path.basename(self.asker.compiler))
        packages = [own, replace(own, torch=self.asker.torch, triton=self.asker.triton)]
        for compiler, places in itertools.product([self.asker.compiler, own.compiler], packages):
            if not self._differences(candidate := replace(places, compiler=compiler)):
                return candidate
        if os.access(self.asker.compiler, os.X_OK):
            own = replace(own, compiler=self.asker.compiler)
        raise MismatchError("; ".join(self._differences(own)))

    def _differences(self, places: Places) -> list[str]:
        return [
            f"it has {name} {found}, and the job needs {wanted}"
            for name, wanted in self.facts
            if (found := _probe(name, places)) != wanted
        ]


def path_fact(path: str) -> str:
    """The name of the fact that stands for a file or folder whose content no version vouches for."""
    return f"path {path}"


def _probe(name: str, places: Places) -> str:
    if name.startswith("path "):
        return _listing(places.expand(name.removeprefix("path ")))
    match name:
        case "torch":
            return _version(places.torch, "version.py")
        case "triton":
            return _version(places.triton, "__init__.py")
        case "compiler":
            return _compiler_identity(places.compiler)
        case "nvcc":
            return _nvcc_version(places.compiler)
        case "host compiler":
            return _compiler_identity(shutil.which("gcc") or "")
        case "native CPU":
            return hashlib.sha256(repr(native_flags(places.compiler)).encode()).hexdigest()[:12]
        case "C library":
            return " ".join(platform.libc_ver())
        case "Python":
            has_headers = Path(places.python_include, "Python.h").exists()
            return str(sysconfig.get_config_var("SOABI")) + ("" if has_headers else " without headers")
    raise ValueError(f"unknown fact {name!r}")


@functools.cache
def _package_folder(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # Blocked with sys.modules[name] = None.
        return ""
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


@functools.cache
def _version(package: str, file: str) -> str:
    """Read, not imported: importing torch takes seconds and hundreds of megabytes."""
    path = Path(package, file)
    text = path.read_text() if package and os.access(path, os.R_OK) else ""
    match = re.search(r"""^__version__ = ["'](.+?)["']""", text, re.MULTILINE)
    return match[1] if match else _MISSING


def _ask(compiler: str, *arguments: str) -> str:
    done = subprocess.run(
        [compiler, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
        env={**os.environ, "LC_ALL": "C"},
    )
    return done.stdout + done.stderr


@functools.cache
def _compiler_identity(compiler: str) -> str:
    if not os.access(compiler, os.X_OK):
        return _MISSING
    lines = _ask(compiler, "-v").splitlines()
    return ", ".join(line.strip() for line in lines if re.match(r"Target: |[\w ]*(gcc|clang) version", line))


@functools.cache
def _nvcc_version(nvcc: str) -> str:
    match = re.search(r"release .*", _ask(nvcc, "--version")) if os.access(nvcc, os.X_OK) else None
    return match[0] if match else _MISSING


@functools.cache
def native_flags(compiler: str) -> tuple[str, ...]:
    """What ``-march=native`` means to this compiler on this CPU, in the compiler's internal flags."""
    if not os.access(compiler, os.X_OK):
        return ()
    lines = _ask(compiler, "-march=native", "-###", "-E", "-x", "c++", os.devnull).splitlines()
    words = [word for line in lines if "cc1" in line and line.startswith(" ") for word in shlex.split(line)]
    flags: list[str] = []
    for word, following in itertools.pairwise([*words, ""]):
        if word in ("--param", "-target-cpu", "-target-feature"):
            flags += [word, following]
        elif word.startswith(("-m", "--param=")):
            flags.append(word)
    return tuple(flags)


@functools.cache
def _listing(path: str) -> str:
    """Names and sizes stand in for contents, which would take too long to read."""
    if os.path.isfile(path):
        return f"a file of {os.path.getsize(path)} bytes"
    if not os.path.isdir(path):
        return _MISSING
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    listed = itertools.islice((file for file in files if not file.endswith(".pyc")), _MOST_FILES_LISTED)
    sizes = sorted((file.removeprefix(path), os.lstat(file).st_size) for file in listed)
    return f"a folder of {len(sizes)} files ({hashlib.sha256(repr(sizes).encode()).hexdigest()[:12]})"
