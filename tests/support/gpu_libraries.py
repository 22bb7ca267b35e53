"""CUTLASS and ROCm, laid out as Inductor expects them."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch
from torch._inductor.codegen.cutlass.utils import try_import_cutlass


def cutlass_options(folder, monkeypatch):
    """NVIDIA's wheel holds the headers and the generators, and Inductor wants a checkout."""
    if not shutil.which("nvcc") or not (spec := importlib.util.find_spec("cutlass_library")):
        pytest.skip("needs nvcc and the package nvidia-cutlass")
    try_import_cutlass.cache_clear()
    package = Path(spec.origin).parent
    # Not every CUDA toolkit has cuRAND's headers, and torch brings them.
    for header in Path(torch.__file__).parents[1].glob("nvidia/*/include/curand_kernel.h"):
        monkeypatch.setenv("CPATH", str(header.parent))
    (folder / "python").symlink_to(package.parent)
    for name in ("include", "tools"):
        (folder / name).symlink_to(package / "source" / name)
    return {
        "cutlass.cutlass_dir": str(folder),
        "cutlass.cutlass_max_profiling_configs": 2,
        "cutlass.cutlass_max_profiling_swizzle_options": [1],
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "CUTLASS",
    }


def rocm_options(folder):
    """Debian spreads its HIP toolchain over /usr."""
    clang = shutil.which("clang-15")
    if not clang or not (bitcode := list(Path("/usr/lib").glob("*/amdgcn/bitcode"))):
        pytest.skip("needs Debian's hipcc")
    (folder / "llvm/bin").mkdir(parents=True)
    (compiler := folder / "llvm/bin/clang").write_text(
        f'#!/bin/sh\nexec {clang} --rocm-path=/usr --rocm-device-lib-path={bitcode[0]} "$@"\n'
    )
    compiler.chmod(0o755)
    return {"rocm.rocm_home": str(folder), "rocm.ck_dir": str(folder / "ck")}
