"""torchtitan 0.2.2, unedited: the time from "Training starts" to its first step, as its own log has it.

Its tokenizer and data are made up. Each side is a new process with every cache empty.
llama-8b's losses mean nothing, since torch's fake process group writes no reduce-scatter's result.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.cold_start import RUN, cold_environment

_AS_RANK_0_OF_8 = "--comm.mode fake_backend --parallelism.tensor_parallel_degree 2"

MODELS = {
    "llama-8b": f"--model.name llama3 --model.flavor 8B --training.local_batch_size 1 {_AS_RANK_0_OF_8}",
    "deepseek": "--model.name deepseek_v3 --model.flavor debugmodel --comm.mode fake_backend",
}


class Training(NamedTuple):
    seconds: float
    losses: list[float]
    output: str


def common_arguments(folder):
    """Writes a tokenizer and a data set there."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{number}" for number in range(2000)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "eos_token": "w2"}))
    Path(folder, "data").mkdir()
    choose = random.Random(0).choices
    texts = (json.dumps({"text": " ".join(choose(words[3:], k=500))}) for _ in range(200))
    Path(folder, "data", "train.jsonl").write_text("\n".join(texts))
    return [
        *("--model.hf_assets_path", folder, "--job.dump_folder", f"{folder}/outputs"),
        *("--training.dataset", "c4_test", "--training.dataset_path", f"{folder}/data"),
        *("--training.steps", "3", "--metrics.log_freq", "1", "--debug.seed", "0", "--compile.enable"),
        *("--activation_checkpoint.mode", "selective", "--activation_checkpoint.selective_ac_option", "op"),
    ]


def train(command, env):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | env
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, **streams) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout]
    output = "".join(line for _, line in lines)
    if process.returncode:
        raise click.ClickException(f"torchtitan failed:\n{output[-5000:]}")
    began, ended = (next(at for at, line in lines if it in line) for it in ("Training starts", "step:  1"))
    return Training(ended - began, list(map(float, re.findall(r"loss: +(\S+)", output))), output)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--log", type=click.File("a"), help="Append each run's output here.")
def main(models, log):
    click.echo("| Model | Stock | raycompile run | Ratio | Last losses |\n|---|---|---|---|---|")
    for name in models or MODELS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            command = [sys.executable, "-m", "torchtitan.train", *common_arguments(folder)]
            stock, ours = (
                train(
                    [*way, *command, *MODELS[name].split()],
                    cold_environment(folder) | {"NGPU": "8", "LOCAL_RANK": "0"},
                )
                for way in ((), RUN)
            )
        click.echo(
            f"| {name} | {stock.seconds:.1f} | {ours.seconds:.1f} | {ours.seconds / stock.seconds:.2f}x "
            f"| {stock.losses[-1]}, {ours.losses[-1]} |"
        )
        if log:
            print(stock.output, ours.output, file=log, flush=True)


if __name__ == "__main__":
    main()
