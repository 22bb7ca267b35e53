"""A node that sees none of the driver's files."""

import os
from pathlib import Path

import pytest
import torch

import raycompile
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import SHARED_TEMP, can_hide_folders


@pytest.mark.skipif(not can_hide_folders(), reason="needs mount namespaces")
@pytest.mark.any_torch
@pytest.mark.slow
def test_it_builds_cpp_and_triton_kernels(new_cluster, empty_caches, tmp_path_factory, request):
    cluster = new_cluster(0)
    # That node has no raycompile either, unless this is an ordinary install: the package has to travel.
    hidden = [tmp_path_factory.getbasetemp(), Path(raycompile.__file__).parent]
    node = cluster.add_node(2, hidden=hidden, env={SHARED_TEMP: ""})
    assert empty_caches().is_relative_to(hidden[0])
    assert not any(os.listdir(f"/proc/{node.processes()[0].pid}/root{folder}") for folder in hidden)
    raycompile.configure(address=cluster.address, fallback=False)

    x = torch.randn(100)
    torch.testing.assert_close(
        torch.compile(kernels.pointwise, backend="raycompile")(x), kernels.pointwise(x)
    )
    assert_all_built_by_actors()
    assert len(list(node.temp.glob("raycompile-headers-*/*.gch"))) == 1

    request.getfixturevalue("fake_h100")
    folder = empty_caches()
    fake_gpu.compile_only(kernels.two_kernels, (64, 512), (4096,))
    assert_all_built_by_actors(2)
    assert {file.read_bytes()[:4] for file in folder.glob("triton/*/*.cubin")} == {b"\x7fELF"}
    assert not cluster.head.processes("ray::CompileActor")
