"""Dynamo's record of which sizes vary, as the store keeps it for a job."""

import pytest
import torch

import raycompile
from tests.support import kernels

pytestmark = pytest.mark.usefixtures("on_cluster")


def test_it_serves_its_own_job_and_no_other(new_machine):
    def graphs(job, *lengths, **options):
        """How many Dynamo makes on a new machine, and how many kernels are built for them."""
        new_machine()
        with torch.compiler.config.patch(job_id=job):
            compiled = torch.compile(kernels.pointwise, backend="raycompile", options=options)
            for x in map(torch.randn, lengths):
                torch.testing.assert_close(compiled(x), kernels.pointwise(x))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"], raycompile.stats().compiled_remote

    assert graphs("varying", 8, 9, 10) == (2, 2)
    assert graphs("varying", 11, 12) == (1, 0)
    assert graphs("another", 8, 9) == graphs(None, 8, 9) == (2, 0)
    assert graphs("varying", 8, 9, **{"raycompile.namespace": "theirs"}) == (2, 0)
