"""Any number of distinct Triton kernels: Inductor's code for a simulated H100, with one constant varied."""

import os
import struct
import tempfile
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from unittest import mock

import pytest

_CONSTANT = 1234567.0
_IN_FLIGHT = 64


def _sources():
    import torch
    from torch._inductor.async_compile import AsyncCompile

    from tests.support import fake_gpu

    def pointwise(x):
        return torch.tanh(x * _CONSTANT)

    def reduction(x):
        return (x * _CONSTANT).softmax(-1)

    fake_gpu.install(pytest.MonkeyPatch())
    with mock.patch.object(AsyncCompile, "triton", autospec=True, side_effect=AsyncCompile.triton) as spy:
        for function in (pointwise, reduction):
            fake_gpu.compile_only(
                function, (64, 256), backend="inductor", config_patches={"compile_threads": 1}
            )
            yield spy.call_args.args[1:3]


def build_all(cluster, count):
    """Build `count` kernels with fallback off. Yields whether each binary holds its own constant."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            cluster.client_env, TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=f"{folder}/triton"
        )
        from torch._inductor.codecache import PyCodeCache

        from raycompile.compilation.compilation import Compilation
        from raycompile.frontend import features
        from raycompile.jobs.protocol import Priority
        from raycompile.kernels import triton_builds
        from raycompile.settings import Settings

        pointwise, reduction = _sources()
        assert not features.install().missing
        pending = {}
        for number in range(count):
            name, source = reduction if number % 10 == 0 else pointwise
            constant = _CONSTANT + 1 + 2 * number
            kernel = getattr(PyCodeCache.load(source.replace(str(_CONSTANT), str(constant))), name)
            compilation = Compilation(Settings(address=cluster.address, fallback=False, force=True))
            (build,) = triton_builds.start_all(compilation, kernel, kernel.configs[:1], Priority.AWAITED)
            PyCodeCache.cache_clear()
            pending[build] = constant
            while len(pending) >= (_IN_FLIGHT if number < count - 1 else 1):
                for done in wait(pending, return_when=FIRST_COMPLETED).done:
                    done.result()
                    (binary,) = Path(done.request.destination.folder).glob("*.cubin")
                    yield struct.pack("<f", pending.pop(done)) in binary.read_bytes()
