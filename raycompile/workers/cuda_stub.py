"""Lets torch's C++ trace for a GPU in a process that has none, and can never make a CUDA context.

That code asks CUDA which GPU it has, to choose attention's back end or a convolution's layout. Without an
answer it would silently choose something slower, and autograd would not run at all.
"""

import ctypes
import subprocess
from pathlib import Path

from raycompile.jobs.facts import c_compiler

_MOST_BYTES = 4096


def read_properties(index: int) -> bytes:
    """CUDA's own description of a real GPU, for ``CudaStub.describe``. Call this after importing torch."""
    runtime, found = ctypes.CDLL(None), ctypes.create_string_buffer(_MOST_BYTES)
    query = getattr(runtime, "cudaGetDeviceProperties_v2", None) or runtime.cudaGetDeviceProperties
    if error := query(found, index):
        raise LookupError(f"CUDA does not describe GPU {index}: error {error}")
    return found.raw.rstrip(b"\0")  # The struct's size differs between versions. torch zeroes it beforehand.


class CudaStub:
    """Make it before torch is imported, so that torch's libraries bind to its functions."""

    def __init__(self, folder: str) -> None:
        library, source = Path(folder, "cuda_stub.so"), Path(__file__).with_suffix(".c")
        command = [str(c_compiler()), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library]
        subprocess.run(command, check=True)  # type: ignore[arg-type]
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    def describe(self, properties: bytes, current_index: int) -> None:
        """torch asks only once, so a process can stand for only one model of GPU."""
        self._library.set_properties(properties, len(properties))
        self._library.cudaSetDevice(current_index)
