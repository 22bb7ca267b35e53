"""CUDA's answers for an H100, which autograd and flex attention need. Import it before torch."""

import tempfile

from raycompile.workers.cuda_stub import CudaStub
from tests.support.stub_driver import FOR_CUDA_STUB

with tempfile.TemporaryDirectory() as _folder:
    CudaStub(_folder).describe(FOR_CUDA_STUB, 0)
