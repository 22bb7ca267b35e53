"""Prints the summary of ``raycompile run`` once.

A command that has compiled prints it as it exits, ahead of the shell's next prompt. For a launcher, or a
command that is killed, the watcher in ``cli/run.py`` prints it just after the exit.
"""

import contextlib
import os
import sys
from pathlib import Path

from raycompile.report import run_summary
from raycompile.settings import SUMMARY_VARIABLE


def _marker(folder: str, command: int) -> Path:
    """The file that exists while the summary is due. ``command`` is the pid of the command."""
    return Path(folder, f"{command}.due")


def expect(folder: str, command: int) -> None:
    _marker(folder, command).touch()


def print_once(folder: str, command: int) -> None:
    with contextlib.suppress(OSError):  # It is not due, or the terminal has gone.
        _marker(folder, command).unlink()
        os.write(2, f"{run_summary.summary(folder)}\n".encode())


def print_if_command() -> None:
    """Call this at exit. It does nothing unless this process is the command of a ``raycompile run``."""
    if folder := os.environ.get(SUMMARY_VARIABLE):
        run_summary.save()
        with contextlib.suppress(AttributeError, OSError, ValueError):  # The program has none, or closed it.
            sys.stdout.flush()
        print_once(folder, os.getpid())
