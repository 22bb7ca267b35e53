"""Real models on the CPU."""

import json
import sys

import pytest
import torch
import transformers

from tests.support.checks import assert_all_built_by_actors


@pytest.mark.usefixtures("on_cluster")
@pytest.mark.slow
def test_generate_with_a_static_cache():
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2)).eval()
    prompt = torch.randint(1000, (1, 8))
    how = {"max_new_tokens": 6, "cache_implementation": "static", "pad_token_id": 0}
    how |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **how)
    model.forward = torch.compile(model.forward, backend="raycompile")
    result = model.generate(prompt, **how)
    torch.testing.assert_close((result.sequences, result.logits), (expected.sequences, expected.logits))
    assert_all_built_by_actors(4)


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks(run_python, tmp_path):
    script = f"""
        import os, sys
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += os.environ["RANK"]
        import raycompile, torch
        from torch import distributed
        from torch.distributed.fsdp import fully_shard
        from tests.support.kernels import mlp

        rank = int(os.environ["RANK"])
        distributed.init_process_group("gloo", init_method="file://{tmp_path}/ranks", rank=rank, world_size=2)
        mesh = distributed.init_device_mesh("cpu", (2,))

        def losses(wrap, compile):
            model = compile(wrap(mlp()))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            torch.manual_seed(rank)
            for _ in range(3):
                optimizer.zero_grad()
                (loss := model(torch.randn(32, 64)).square().mean()).backward()
                optimizer.step()
                yield loss.item()

        for wrap in (torch.nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
            torch.compiler.reset()
            torch._inductor.utils.clear_caches()
            os.environ["TORCHINDUCTOR_CACHE_DIR"] += "+"
            before = raycompile.stats()
            compiled = list(losses(wrap, lambda model: torch.compile(model, backend="raycompile")))
            eager = list(losses(wrap, lambda model: model))
            torch.testing.assert_close(compiled, eager, atol=1e-5, rtol=1e-4)
            served = [s.compiled_remote + s.deduplicated + s.cache_hits for s in (before, raycompile.stats())]
            assert served[1] - served[0] >= 2 and not raycompile.stats().compiled_local, raycompile.stats()
        distributed.destroy_process_group()
    """
    both = 'RANK=0 "$0" "$1" & RANK=1 "$0" "$1" || { kill $!; exit 1; }; wait $!'
    run_python(script, "sh", "-c", both, sys.executable, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
def test_pieces_under_ddp_and_fsdp2(run_python, tmp_path):
    script = f"""
        import os
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += os.environ["RANK"]
        import raycompile, torch
        from torch import distributed
        from torch.distributed.fsdp import fully_shard
        from tests.support.pieces import Stack, residual

        raycompile.configure(pieces="on")
        rank = int(os.environ["RANK"])
        distributed.init_process_group("gloo", init_method="file://{tmp_path}/ranks", rank=rank, world_size=2)
        mesh = distributed.init_device_mesh("cpu", (2,))

        def losses(wrap, compile):
            torch.manual_seed(0)
            model = compile(wrap(Stack(residual)))
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            torch.manual_seed(rank)
            for _ in range(3):
                optimizer.zero_grad()
                (loss := model(torch.randn(4, 8)).square().mean()).backward()
                optimizer.step()
                yield loss.item()

        # With buckets this small, Dynamo would cut the graph itself.
        distributed._DEFAULT_FIRST_BUCKET_BYTES = 100
        ddp = lambda model: torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
        for wrap in (ddp, lambda model: fully_shard(model, mesh=mesh)):
            torch.compiler.reset()
            before = raycompile.stats().pieces_reused
            compiled = list(losses(wrap, lambda model: torch.compile(model, backend="raycompile")))
            eager = list(losses(wrap, lambda model: model))
            torch.testing.assert_close(compiled, eager, atol=1e-5, rtol=1e-4)
            stats = raycompile.stats()
            assert (stats.pieces_reused - before, stats.fallback_reasons) == (3, {{}}), stats
        distributed.destroy_process_group()
    """
    both = 'RANK=0 "$0" "$1" & RANK=1 "$0" "$1" || { kill $!; exit 1; }; wait $!'
    run_python(script, "sh", "-c", both, sys.executable, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
def test_of_two_ranks_only_one_hits_and_a_new_machine_compiles_and_probes_nothing(run_python, tmp_path):
    script = f"""
        import os, subprocess, sys
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += os.environ["RUN"]
        del os.environ["TORCHINDUCTOR_VEC_ISA_OK"]
        import raycompile, torch
        from torch import distributed
        from torch._inductor.cpp_builder import CppBuilder
        from tests.support.kernels import gradients, mlp

        run = os.environ["RUN"]
        model, x = mlp(), torch.randn(32, 64)
        expected = gradients(model, x)
        if run != "first":
            CppBuilder.build = None
            distributed.init_process_group("gloo", "file://{tmp_path}/ranks", rank=int(run), world_size=2)
        raycompile.configure(store="{tmp_path}/store", namespace="other" if run == "1" else "ours")
        found = gradients(torch.compile(model, backend="raycompile"), x)
        if run != "first":
            for gradient in found:
                distributed.all_reduce(gradient.div_(2))
            stats = raycompile.stats()
            assert (stats.compiled_remote, bool(stats.graph_cache_hits)) == (0, run == "0"), stats
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        raycompile.shutdown()
    """
    runs = 'RUN=first "$0" "$1" || exit; RUN=0 "$0" "$1" & RUN=1 "$0" "$1" || { kill $!; exit 1; }; wait $!'
    run_python(script, "sh", "-c", runs, sys.executable, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
def test_four_ranks_of_fsdp2_and_tensor_parallel_compile_each_piece_once(run_python, tmp_path):
    script = f"""
        import json, os
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += os.environ["RANK"]
        import raycompile, torch
        from torch import distributed, nn
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel
        from raycompile.graph.remote.sent_job import SentJob

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16, bias=False)

            def forward(self, x):
                return x + self.down(self.up(x).tanh())

        class Model(nn.Sequential):
            def forward(self, x):
                return super().forward(x)

        rank, keys, send = int(os.environ["RANK"]), set(), SentJob._send
        SentJob._send = lambda sent, job: keys.add((job.build.stage, job.key)) or send(sent, job)
        raycompile.configure(pieces="on", worker_wait_s=120)
        distributed.init_process_group("gloo", init_method="file://{tmp_path}/ranks", rank=rank, world_size=4)
        mesh = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        def losses(backend):
            torch.compiler.reset()
            torch.manual_seed(0)
            model = Model(*(Block() for _ in range(6)))
            for block in model:
                plan = dict(up=parallel.ColwiseParallel(), down=parallel.RowwiseParallel())
                parallel.parallelize_module(block, mesh["tp"], plan)
            model.compile(backend=backend)
            fully_shard(model, mesh=mesh["dp"])
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            torch.manual_seed(mesh["dp"].get_local_rank())
            for _ in range(3):
                optimizer.zero_grad()
                (loss := model(torch.randn(4, 16)).square().mean()).backward()
                optimizer.step()
                yield loss.item()

        torch.testing.assert_close(list(losses("raycompile")), list(losses("inductor")), atol=1e-5, rtol=1e-5)
        with open("{tmp_path}/%d.json" % rank, "w") as file:
            json.dump(vars(raycompile.stats()) | dict(keys=list(keys)), file)
        distributed.destroy_process_group()
    """
    each = 'for r in 0 1 2 3; do RANK=$r timeout 600 "$0" "$1" & p="$p $!"; done; '
    each += "for r in $p; do wait $r || exit; done"
    run_python(script, "sh", "-c", each, sys.executable, GLOO_SOCKET_IFNAME="lo")
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    (pieces,) = {it["pieces_compiled"] for it in ranks}
    forwards = {key for it in ranks for stage, key in it["keys"] if stage == "forward"}
    assert sum(it["graphs_remote"] for it in ranks) == len(forwards) == pieces < 6, ranks
    assert [it["fallback_reasons"] for it in ranks] == [{}] * 4
