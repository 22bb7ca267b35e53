"""Dynamo's record of which sizes vary, as the store keeps it for a job."""

import pytest
import torch

import raycompile
from raycompile.report import graph_rows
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


@pytest.mark.usefixtures("one_rank")
def test_frames_within_a_ddp_model_are_served_and_named_too(new_machine):
    def graphs(*lengths):
        new_machine()
        with torch.compiler.config.patch(job_id="parallel"), torch.no_grad():
            model = torch.compile(kernels.mlp(), backend="raycompile")
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            for length in lengths:
                parallel(torch.randn(length, 64))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert (graphs(8, 9), graphs(11, 12)) == (2, 1)
    assert graph_rows.rows[-1]["name"].startswith("_MLP")
