"""Each example as a user runs it, with fallback off. test_install.py has the quick start."""

import os
import re

import pytest

from tests.support.cluster import OWN_NETWORK

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root, for a network of its own")


def assert_two_ranks_built_each_kernel_once(output, tmp_path):
    """The ranks share Inductor's folder. One that finds a kernel there counts nothing, so the folder tells
    how many kernels there are."""
    kernels = len(list(tmp_path.glob("inductor/*/*.main.so")))
    first, second = map(int, re.findall(r"Rank \d: .* (\d+) built, \d+ shared, 0 built locally", output))
    assert 2 <= first + second <= kernels, output


@needs_root
@pytest.mark.slow
def test_two_nodes(run_example):
    output = run_example(*OWN_NETWORK, "./two_nodes.sh", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1").stdout
    assert len(re.findall(r"ok +node .*127\.0\.0\.[23].*built a kernel", output)) == 4
    assert "The result matches eager." in output
    assert re.search(r"kernels +[1-9]", output)


@pytest.mark.slow
def test_hugging_face(run_example, tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(99)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=99, n_layer=1, n_embd=32, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    output = run_example(
        "python", "hugging_face.py", tmp_path / "model", "w5 w6", RAYCOMPILE_ADDRESS="local"
    ).stdout
    assert "The same tokens as eager: True" in output


@needs_root
@pytest.mark.slow
def test_ddp_under_torchrun(run_example, tmp_path):
    done = run_example(*OWN_NETWORK, "torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=2", "ddp.py")
    assert_two_ranks_built_each_kernel_once(done.stdout, tmp_path)
    assert "raycompile:" not in done.stderr


@needs_root
@pytest.mark.slow
def test_ddp_under_slurm(run_example, tmp_path):
    """Slurm is simulated, with one node: srun drops its options and runs the command."""
    for name, body in {
        "scontrol": "echo 127.0.0.1",
        "srun": 'while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "SLURM_JOB_NODELIST": "one",
        "SLURM_JOB_NUM_NODES": "1",
        "RANKS_PER_NODE": "2",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    assert_two_ranks_built_each_kernel_once(
        run_example(*OWN_NETWORK, "bash", "ddp.sbatch", **job).stdout, tmp_path
    )


@needs_root
@pytest.mark.slow
def test_ray_train(run_example, tmp_path):
    assert_two_ranks_built_each_kernel_once(
        run_example(*OWN_NETWORK, "python", "ray_train.py", RAY_DEDUP_LOGS="0").stdout, tmp_path
    )


@pytest.mark.slow
def test_max_autotune_and_its_report(run_example):
    assert (
        "Candidates timed: 4" in run_example("python", "max_autotune.py", RAYCOMPILE_ADDRESS="local").stdout
    )
    assert re.search(
        r"Tuning winners.*256x512.*Estimated peak memory",
        run_example("raycompile", "report", COLUMNS="200").stdout,
        re.S,
    )


@pytest.mark.slow
def test_warm_store(run_example):
    script = (
        "import raycompile, torch; torch.compile(lambda x: x.sin(), backend='raycompile')(torch.ones(64));"
    )
    script += (
        "print('built', raycompile.stats().compiled_remote, 'graphs', raycompile.stats().graph_cache_hits)"
    )
    output = run_example("./warm_store.sh", "python", "-c", script).stdout
    assert re.findall(r"built (\d) graphs (\d)", output) == [("1", "0"), ("0", "2")]


@pytest.mark.slow
def test_background(run_example, tmp_path):
    output = run_example("python", "background.py", tmp_path / "steps.png", OMP_NUM_THREADS="1").stdout
    ours, stocks = map(int, re.findall(r"and (\d+) steps ran eagerly", output))
    assert ours > stocks == 0
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
