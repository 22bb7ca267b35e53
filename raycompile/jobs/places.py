"""Where a machine keeps torch, Triton, Python's headers and the compiler."""

import functools
import importlib.util
import os
import re
import shutil
import sysconfig
from dataclasses import dataclass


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


@functools.cache
def _package_folder(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # Blocked with sys.modules[name] = None.
        return ""
    return os.path.dirname(spec.origin) if spec and spec.origin else ""
