"""Lets a generated kernel file be imported without torch, which would cost 4 s and 350 MB a worker."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NoReturn

# Kernels call functions from these, so they are loaded from the real files. They need only Triton.
_REAL = ("torch._inductor.runtime.triton_helpers", "torch._inductor.runtime.triton_compat")


class _Absent:
    """A name from torch. It can be imported, but any use of it fails, so that none gives a wrong kernel."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> "_Absent":
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return _Absent(f"{self._name}.{attribute}")

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise ImportError(f"the kernel uses {self._name}, and compile workers do not import torch")

    __call__ = __bool__ = __eq__ = __iter__ = _refuse
    __hash__ = object.__hash__


class _Package(ModuleType):
    """A stub for one of torch's modules."""

    def __getattr__(self, attribute: str) -> object:
        name = f"{self.__name__}.{attribute}"
        if attribute.startswith("__") or name in _REAL:
            raise AttributeError(attribute)
        return _Absent(name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that serves stubs for all of torch but the modules in _REAL."""

    def __init__(self, torch_folder: str) -> None:
        self._site = Path(torch_folder).parent

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in _REAL:
            return importlib.util.spec_from_file_location(name, self._site / f"{name.replace('.', '/')}.py")
        if name.partition(".")[0] == "torch":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Package(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(torch_folder: str) -> None:
    sys.meta_path.insert(0, _Finder(torch_folder))
    version: dict[str, object] = {}
    exec(Path(torch_folder, "version.py").read_text(), version)
    vars(importlib.import_module("torch"))["version"] = SimpleNamespace(**version)
