"""``raycompile run``."""

import contextlib
import os
import signal
import subprocess
import tempfile

import click

from raycompile import settings
from raycompile.errors import SettingError
from raycompile.jobs.environment import ENABLE_VARIABLE
from raycompile.report import run_summary

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SENT_BY_KERNEL = 0x80  # SI_KERNEL


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Run COMMAND with RAYCOMPILE_ENABLE=1, and then say what the cluster did for it."""
    try:
        settings.resolve()
    except SettingError as error:
        raise click.ClickException(str(error)) from None
    with tempfile.TemporaryDirectory(prefix="raycompile-run-", ignore_cleanup_errors=True) as folder:
        env = {**os.environ, ENABLE_VARIABLE: "1", settings.SUMMARY_VARIABLE: folder}
        try:
            status = _run(command, env)
        except OSError as error:
            click.echo(f"raycompile: cannot run {command[0]}: {error.strerror}", err=True)
            raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
        with contextlib.suppress(OSError):  # The terminal has gone.
            click.echo(run_summary.summary(folder), err=True)
    if status < 0:  # End as the command did. A shell's loop stops only for that.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    raise SystemExit(status)


def _run(command: tuple[str, ...], env: dict[str, str]) -> int:
    watched = [signal.SIGCHLD, *_PASSED_ON]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    child = subprocess.Popen(
        command,
        env=env,
        close_fds=False,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before),
    )
    while (status := child.poll()) is None:
        got = signal.sigtimedwait(watched, 1)
        # A terminal sends Ctrl-C to the command too, and many programs take a second one as "quit now".
        if (
            got
            and got.si_signo != signal.SIGCHLD
            and (got.si_code != _SENT_BY_KERNEL or got.si_signo == signal.SIGHUP)
        ):
            child.send_signal(got.si_signo)
    return status
