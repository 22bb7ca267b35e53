"""The recipe for torchtitan: its own trainer, with FSDP2 or tensor parallel and each block compiled."""

import sys
from pathlib import Path

import pytest

from benchmarks import titan
from benchmarks.cold_start import RUN, cold_environment
from tests.support.cluster import free_port

SMALL = "--model.flavor debugmodel --training.seq_len 64 --training.local_batch_size 2"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_two_ranks_match_stock_and_a_new_node_builds_nothing(cluster, tmp_path, tensor_parallel):
    pytest.importorskip("torchtitan")
    command = [
        *(Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        *(f"--master-port={free_port()}", "-m", "tests.support.titan_on_cpu"),
        *titan.common_arguments(str(tmp_path)),
        *f"{SMALL} --parallelism.tensor_parallel_degree {tensor_parallel}".split(),
        *("--training.mixed_precision_param", "float32"),
    ]
    env = {"RAYCOMPILE_ADDRESS": cluster.address, "RAYCOMPILE_FALLBACK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"RAYCOMPILE_WORKER_WAIT_S": "300", "TORCH_COMPILE_CACHE_KEY_TAG": tmp_path.name}
    stock, cold, warm = (
        titan.train([*way, *command], cold_environment(tmp_path) | env) for way in ((), RUN, RUN)
    )
    assert len(stock.losses) == 6
    for ours in (cold, warm):
        assert sorted(ours.losses) == pytest.approx(sorted(stock.losses), abs=1e-3)
        assert "graph_cannot_be_sent" not in ours.output
    assert "from graph actors" in cold.output
    assert "0 built by actors, 0 built here" in warm.output
