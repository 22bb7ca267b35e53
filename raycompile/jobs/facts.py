"""The facts about a machine that a build depends on. Each has a name, which any machine can answer.

Saved jobs hold names and answers, so the answer to a name never changes its form.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from raycompile.jobs.places import Places
from raycompile.system import digests

ARCHITECTURE = "architecture"

_MISSING = "none"

# The parts of torch that run in a build or a timing, apart from its C++ libraries and its headers.
_TORCH_RUNTIME = "_inductor/runtime"

_STANDARD_HEADERS = ("-includecmath", "-includecstdlib", "-includelimits")


def content_fact(path: str) -> str:
    """The name of the fact that stands for the content of a file or folder."""
    return f"content of {path}"


def probe(name: str, places: Places) -> str:
    """This machine's value for the named fact. Slow probes are cached until ``forget``."""
    if name.startswith("content of "):
        return _content(places.expand(name.removeprefix("content of ")))
    match name:
        case "architecture":
            return platform.machine()
        case "torch":
            return _version(places.torch, "version.py")
        case "torch build":
            return _torch_build(places.torch)
        case "torch headers":
            return _content(os.path.join(places.torch, "include"))
        case "triton":
            return _version(places.triton, "__init__.py")
        case "triton build":
            return _content(places.triton, (".py", ".c", ".bc", "libtriton.so"))
        case "compiler":
            return _compiler_version(places.compiler)
        case "compiler build":
            return _compiler_build(places.compiler)
        case "standard headers":
            return _standard_headers(places.compiler)
        case "nvcc":
            return _nvcc_version(places.compiler)
        case "nvcc build":
            return _nvcc_build(places.compiler)
        case "host compiler":
            return _compiler_version(shutil.which("gcc") or "")
        case "host compiler build":
            return _compiler_build(shutil.which("gcc") or "")
        case "native CPU":
            return hashlib.sha256(repr(native_flags(places.compiler)).encode()).hexdigest()[:12]
        case "CPU flags":
            return digests.short(cpu_flags())
        case "C compiler":
            return "present" if c_compiler() else _MISSING
        case "Python version":
            return ".".join(platform.python_version_tuple()[:2])
        case "C library":
            return " ".join(platform.libc_ver())
        case "Python":
            has_headers = Path(places.python_include, "Python.h").exists()
            return str(sysconfig.get_config_var("SOABI")) + ("" if has_headers else " without headers")
    raise ValueError(f"unknown fact {name!r}")


def c_compiler() -> str | None:
    return shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")


@functools.cache
def cpu_flags() -> str:
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def forget() -> None:
    for remembered in (_content, _version, _torch_build, _compiler_build, _nvcc_build, _output_of):
        remembered.cache_clear()


@functools.cache
def _content(path: str, suffixes: tuple[str, ...] = ("",)) -> str:
    with contextlib.suppress(OSError):
        if os.path.isdir(path):
            return digests.of_folder(path, suffixes)
        if os.path.isfile(path):
            return digests.short(digests.of_file(path))
    return _MISSING


@functools.cache
def _version(package: str, file: str) -> str:
    """A package's version, read from its file: importing torch takes seconds and hundreds of megabytes."""
    path = Path(package, file)
    text = path.read_text() if package and os.access(path, os.R_OK) else ""
    match = re.search(r"""^__version__ = ["'](.+?)["']""", text, re.MULTILINE)
    return match[1] if match else _MISSING


@functools.cache
def _torch_build(package: str) -> str:
    libraries = sorted([*Path(package).glob("lib/libtorch*.so"), *Path(package).glob("lib/libc10*.so")])
    return _contents([Path(package, "version.py"), Path(package, _TORCH_RUNTIME), *libraries])


def _contents(paths: Iterable[Path | str]) -> str:
    found = [_content(str(path)) for path in paths]
    return digests.short(found) if set(found) != {_MISSING} else _MISSING


@functools.cache
def _output_of(compiler: str, *arguments: str) -> str:
    """What the compiler prints. Nothing, if this machine cannot run it."""
    try:
        done = subprocess.run(
            [compiler, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
            env={**os.environ, "LC_ALL": "C"},
        )
    except BlockingIOError:
        raise  # No process can start just now, which says nothing of the compiler.
    except OSError:
        return ""
    return done.stdout + done.stderr


def _compiler_version(compiler: str) -> str:
    if not (lines := _output_of(compiler, "-v").splitlines()):
        return _MISSING
    return ", ".join(line.strip() for line in lines if re.match(r"Target: |[\w ]*(gcc|clang) version", line))


@functools.cache
def _compiler_build(compiler: str) -> str:
    """A digest of the compiler, which may be a wrapper, and of the programs that it would run."""
    steps = _output_of(compiler, "-###", "-c", "-x", "c++", os.devnull).splitlines()
    programs = [shlex.split(step)[0] for step in steps if re.match(r' ["/\w]', step)]
    return _contents([compiler, *(shutil.which(program) or "" for program in programs)])


def _standard_headers(compiler: str) -> str:
    """A digest of the preprocessed headers. Whole include folders differ even between equivalent nodes."""
    text = _output_of(compiler, "-E", "-P", *_STANDARD_HEADERS, "-x", "c++", os.devnull)
    return digests.short(text) if text else _MISSING


def _nvcc_version(nvcc: str) -> str:
    match = re.search(r"release .*", _output_of(nvcc, "--version"))
    return match[0] if match else _MISSING


@functools.cache
def _nvcc_build(nvcc: str) -> str:
    """A digest of nvcc and its toolkit. nvcc may be a link or a wrapper, so it is asked for the folder."""
    top = re.search(r"(?m)^#\$ TOP=(.*)", _output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
    parts = ("bin/ptxas", "nvvm/bin/cicc", "nvvm/libdevice", "include/crt") if top else ()
    return _contents([nvcc, *(Path(top[1], part) for part in parts if top)])


@functools.cache
def native_flags(compiler: str) -> tuple[str, ...]:
    """What ``-march=native`` means to this compiler on this CPU, in the compiler's internal flags."""
    lines = _output_of(compiler, "-march=native", "-###", "-E", "-x", "c++", os.devnull).splitlines()
    words = [word for line in lines if "cc1" in line and line.startswith(" ") for word in shlex.split(line)]
    flags: list[str] = []
    for word, following in itertools.pairwise([*words, ""]):
        if word in ("--param", "-target-cpu", "-target-feature"):
            flags += [word, following]
        elif word.startswith(("-m", "--param=")):
            flags.append(word)
    return tuple(flags)
