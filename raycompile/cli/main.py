"""The ``raycompile`` command."""

import faulthandler
import os
import tempfile
from pathlib import Path

import click

from raycompile._version import __version__
from raycompile.cli.cache import cache
from raycompile.cli.doctor import doctor
from raycompile.cli.report import report
from raycompile.cli.run import run
from raycompile.cli.status import status
from raycompile.jobs import replay_file
from raycompile.jobs.job import Verdict
from raycompile.jobs.toolchain import MismatchError
from raycompile.workers.handler import Setup, build_environment, start_handler


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Compile TorchInductor's graphs and kernels on Ray actors."""


for command in (cache, doctor, report, run, status):
    main.add_command(command)


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def replay(file: Path) -> None:
    """Build the saved job FILE in this process, where a debugger can watch.

    A job is code: replay only files that you trust.
    """
    try:
        job = replay_file.load(file)
        places = job.toolchain.locate()
    except replay_file.NotAJobError as error:
        raise click.ClickException(str(error)) from None
    except MismatchError as error:
        raise click.ClickException(f"This machine lacks the job's toolchain: {error}") from None

    env = build_environment(job.toolchain, places)
    os.environ.clear()
    os.environ.update(env)
    faulthandler.enable()
    click.echo(f"Building {job.name} in process {os.getpid()}", err=True)
    with tempfile.TemporaryDirectory(prefix="raycompile-replay-") as folder:
        setup = Setup(
            job.toolchain.kind, places, os.path.join(folder, "scratch"), with_torch=True, is_replay=True
        )
        outcome, _ = start_handler(setup).do(job)
    if outcome.verdict is not Verdict.BUILT:
        raise click.ClickException(f"{job.name} did not build:\n{outcome.detail}")
    click.echo(f"Built {job.name} in {outcome.seconds:.1f} s")
