"""``raycompile run``.

This process becomes the command. So the command gets each signal straight from its sender, and has the
terminal and the exit status to itself. A parent that passed signals on could not tell whether the command had
been sent the same one, and many programs take a second signal as "quit now, without saving".
"""

import contextlib
import os
import select
import shutil
import signal
import tempfile
import time

import click

from raycompile import settings
from raycompile.cli import warming
from raycompile.errors import SettingError
from raycompile.jobs.environment import ENABLE_VARIABLE
from raycompile.report import closing_summary
from raycompile.system.processes import is_running

_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_STDERR = 2
_POLL_S = 0.1


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--warm",
    is_flag=True,
    help="Fill the store: use empty local caches, and fail if anything was not stored.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(warm: bool, command: tuple[str, ...]) -> None:
    """Run COMMAND with RAYCOMPILE_ENABLE=1, and then say what the cluster did for it."""
    try:
        chosen = settings.resolve()
    except SettingError as error:
        raise click.ClickException(str(error)) from None
    if warm and chosen.store_mode != "readwrite":
        raise click.ClickException(
            f"--warm cannot fill the store, because store_mode is {chosen.store_mode}."
        )
    folder = tempfile.mkdtemp(prefix="raycompile-run-")
    env = {**os.environ, ENABLE_VARIABLE: "1", settings.SUMMARY_VARIABLE: folder}
    try:
        if warm:
            status = warming.run(command, env, folder, chosen)
            shutil.rmtree(folder, ignore_errors=True)
            raise SystemExit(status)
        closing_summary.expect(folder, os.getpid())
        _start_watcher(folder)
        for number in _IGNORED_BY_PYTHON:  # The command would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:  # An empty name is a ValueError.
        shutil.rmtree(folder, ignore_errors=True)
        click.echo(f"raycompile: cannot run {command[0]}: {getattr(error, 'strerror', error)}", err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None


def _start_watcher(folder: str) -> None:
    """Start a process that outlives this one, to print the summary if it is still due and remove ``folder``.

    The watcher is forked twice, so that the command has no child that it does not know of. It keeps all
    signals blocked, since a scheduler may send one to every process of the job.
    """
    command = os.getpid()
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if (child := os.fork()) == 0:
            try:
                os.setsid()
                if os.fork() == 0:
                    _watch(command, folder)
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # Whoever started us ignores SIGCHLD.
            os.waitpid(child, 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def _watch(command: int, folder: str) -> None:
    # A reader of the command's pipes must see them close when the command closes them.
    os.closerange(0, _STDERR)
    os.closerange(_STDERR + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    _wait_for_exit(command)
    closing_summary.print_once(folder, command)
    shutil.rmtree(folder, ignore_errors=True)


def _wait_for_exit(pid: int) -> None:
    """Wait for a process that is not this one's child."""
    try:
        select.select([os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):  # Linux before 5.3, or a Python that was built for it.
        while is_running(pid):
            time.sleep(_POLL_S)
