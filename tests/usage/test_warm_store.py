"""Warming a store in one place, and relying on it in another."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

RUN = (Path(sys.executable).with_name("raycompile"), "run")

SERVICE = """
    import json, os, psutil, torch, raycompile

    class Service(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    torch.manual_seed(0)
    model = Service(torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
    x = torch.randn(int(os.environ.get("LENGTH", 512)), 16)
    found = []
    for function in (torch.compile(model, backend=os.environ.get("BACKEND", "inductor")), model):
        (output := function(x)).sin().sum().backward()
        found.append([output, *(it.grad for it in model.parameters())])
        model.zero_grad()
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)
    helpers = psutil.Process().children(recursive=True)
    has_ray = any("/ray/" in it.path for helper in helpers for it in helper.memory_maps())
    print(json.dumps(vars(raycompile.stats()) | {"has_ray": has_ray}))
"""


def built(stats):
    return stats["compiled_remote"] + stats["compiled_local"] + stats["graphs_remote"]


def test_an_operator_warms_a_store_exports_one_job_and_serves_without_a_cluster(
    run_python, new_cluster, command, tmp_path
):
    cluster, first, second = new_cluster(2), tmp_path / "first", tmp_path / "second"
    in_ci = {"RAYCOMPILE_ADDRESS": cluster.address, "RAYCOMPILE_STORE": str(first), "RAYCOMPILE_FALLBACK": ""}
    warmed = run_python(SERVICE, *RUN, "--warm", sys.executable, TORCH_COMPILE_JOB_ID="service", **in_ci)
    listed = json.loads(command("cache", "ls", "--store", first, "--json").stdout)["entries"]
    graphs = sum(it["function"] == "Service" for it in listed)
    assert re.search(rf"sent to the store: {graphs} entries of graphs, [1-9]\d* kernels", warmed.stderr)
    assert "the store has all" in warmed.stderr
    another = "import torch; torch.compile(lambda x: x.cos())(torch.ones(9))"
    run_python(another, *RUN, sys.executable, TORCH_COMPILE_JOB_ID="another", **in_ci)

    def functions(store):
        entries = json.loads(command("cache", "ls", "--store", store, "--json").stdout)["entries"]
        return {it["function"] for it in entries} - {""}

    exported = command("cache", "export", "--store", first, "--job", "service", tmp_path / "job.tar")
    assert (exported.returncode, exported.stderr) == (0, "")
    assert command("cache", "import", "--store", second, tmp_path / "job.tar").returncode == 0
    assert (functions(first), functions(second)) == ({"Service", "<lambda>"}, {"Service"})
    cluster.close()
    shutil.rmtree(first)

    serving = in_ci | {"RAYCOMPILE_STORE": str(second), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "new")}
    serving |= {"RAYCOMPILE_STORE_MODE": "readonly", "RAYCOMPILE_ON_MISS": "raise", "BACKEND": "raycompile"}
    before = sorted(second.rglob("*"))
    served = run_python(SERVICE, **serving)
    stats = json.loads(served.stdout)
    assert (built(stats), stats["fallback_reasons"], stats["has_ray"]) == (0, {}, False)
    assert "raycompile:" not in served.stderr
    assert (
        stats["cache_hits"] == built(json.loads(warmed.stdout)) - json.loads(warmed.stdout)["graphs_remote"]
    )
    assert (stats["graph_ms_avoided"] > 0, stats["kernel_ms_avoided"] > 0) == (True, True)
    assert sorted(second.rglob("*")) == before
    with pytest.raises(AssertionError, match="the shape 384 x 16, and the store has 512 x 16"):
        run_python(SERVICE, **serving, LENGTH="384")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RAYCOMPILE_STORE": "/proc/store"}, "The store could not be read or written"),
        ({"TORCHINDUCTOR_COMPILE_THREADS": "1"}, "one compile thread"),
        ({"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}, "has used no entry"),
        ({"RAYCOMPILE_STORE_MAX_GB": "0.00001"}, "It lacks"),
        ({"RAYCOMPILE_ADDRESS": "auto"}, "It could not be checked"),
        ({"RAYCOMPILE_STORE_MODE": "readonly"}, "store_mode is readonly"),
    ],
)
def test_a_warming_run_fails_if_anything_was_not_stored(run_python, tmp_path, variables, words):
    variables = {"RAYCOMPILE_STORE": str(tmp_path / "store"), "RAYCOMPILE_FALLBACK": "", **variables}
    with pytest.raises(AssertionError, match=words):
        run_python(SERVICE, *RUN, "--warm", sys.executable, **variables)


FINE_TUNE = """
    import json, os, peft, torch, transformers as hf, raycompile

    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, vocab_size=96)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    texts = [torch.randint(96, (length,)) for length in (9, 12, 15, 18, 21, 24, 27, 30)]
    arguments = hf.TrainingArguments(
        os.environ["FOLDER"], torch_compile=True, per_device_train_batch_size=1, max_steps=8, save_steps=4,
        learning_rate=0.05, logging_steps=1, report_to="none", disable_tqdm=True, remove_unused_columns=False,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=[dict(input_ids=it, labels=it) for it in texts])
    trainer.train(os.environ.get("CHECKPOINT"))
    losses = [it["loss"] for it in trainer.state.log_history if "loss" in it]
    print(json.dumps(vars(raycompile.stats()) | {"losses": losses}))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_fine_tune_with_varying_lengths_resumes_on_a_new_node_and_builds_nothing(run_python, tmp_path):
    def train(node, *launcher, **variables):
        variables |= {
            "FOLDER": str(tmp_path / node),
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / f"{node}.cache"),
        }
        done = run_python(FINE_TUNE, *launcher, sys.executable, TORCH_COMPILE_JOB_ID="tune", **variables)
        return json.loads(done.stdout.splitlines()[-1])

    stock, first = train("stock"), train("first", *RUN)
    resumed = train("second", *RUN, CHECKPOINT=str(tmp_path / "first" / "checkpoint-4"))
    assert (built(stock), built(first) > 0, len(set(stock["losses"]))) == (0, True, 8)
    assert (built(resumed), resumed["miss_reasons"], resumed["cache_hits"] > 0) == (0, {}, True), resumed
    assert first["losses"] == pytest.approx(stock["losses"], abs=1e-4)
    assert resumed["losses"] == pytest.approx(stock["losses"], abs=1e-4)


@pytest.mark.slow
def test_a_restart_with_dtensors_stores_nothing_new(run_python, tmp_path):
    script = """
        import json, torch, raycompile
        from torch.distributed.tensor import DeviceMesh, parallel
        from tests.support.ranks import as_rank

        with as_rank(0):
            model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16))
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, DeviceMesh("cpu", [0, 1]), plan, src_data_rank=None)
            torch.compile(model, backend="raycompile")(torch.randn(4, 16)).sum().backward()
        print(json.dumps(vars(raycompile.stats())))
        raycompile.shutdown()
    """

    def start(node):
        variables = {
            "RAYCOMPILE_STORE": str(tmp_path / "store"),
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / node),
        }
        return json.loads(run_python(script, **variables).stdout), sorted(tmp_path.glob("store/v1/*/*/*"))

    (first, stored), (second, stored_later) = start("first"), start("second")
    assert (built(first) > 0, built(second), second["miss_reasons"]) == (True, 0, {})
    assert stored_later == stored
