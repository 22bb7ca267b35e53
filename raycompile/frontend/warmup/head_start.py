"""Gets the cluster ready while the program still loads its model and data.

A process of its own does that, as another client of the same cluster. So the program gains no thread, child,
variable or CUDA state, and does not wait at its exit.
"""

import contextlib
import functools
import json
import os
import select
import socket
import sys
import threading
import time

from raycompile import settings as all_settings
from raycompile.errors import SettingError
from raycompile.settings import Settings
from raycompile.system import machine, program
from raycompile.system.processes import is_running, start_orphan, start_thread

_REQUEST_VARIABLE = "_RAYCOMPILE_HEAD_START"
_LONGEST_S = 300.0
_AFTER_FIRST_COMPILE_S = 20.0  # The program's own client has taken the actors over by then.
_RENEW_S = 5.0
_POLL_S = 0.25


def request(settings: Settings | None = None) -> None:
    """Returns at once. A program has one head start on each machine."""
    with contextlib.suppress(OSError, SettingError):  # The first compile reports what is wrong.
        _request(settings or all_settings.resolve())


@functools.cache
def _request(settings: Settings) -> None:
    # A program that uses Ray has a cluster and packages that only its own process knows.
    if program.is_worker() or "ray._raylet" in sys.modules or settings.on_miss == "raise":
        return
    if sys.platform == "linux" and machine.has_spare_cores():
        env = {**os.environ, all_settings.SUMMARY_VARIABLE: ""}
        env[_REQUEST_VARIABLE] = json.dumps([os.getpid(), sys.orig_argv, vars(settings)])
        program.head_start().start_if_first(lambda listener: start_orphan(__name__, listener, env))


def main(fd: int) -> None:
    """Runs until the program has ended, or has begun to compile."""
    pid, sys.orig_argv, chosen = json.loads(os.environ.pop(_REQUEST_VARIABLE))
    (listener := socket.socket(fileno=fd)).set_inheritable(False)
    has_asked = threading.Event()
    start_thread("raycompile-head-start", functools.partial(_exit_when_over, pid, listener, has_asked))
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Our own entry point would ask for a head start again.
    import torch

    from raycompile.compilation import marks
    from raycompile.compilation.compilation import Compilation
    from raycompile.frontend.warmup.moments import Warmup

    warmup = Warmup(compilation := Compilation(settings := Settings(**chosen)))
    mark = marks.of_program(settings, compilation.store)
    if compilation.is_serial or (mark is not None and not mark.is_missing()):
        return
    gpu = 0 if torch.cuda.is_available() else None  # Reading its properties makes no context.
    while True:
        warmup.while_the_program_loads(gpu)
        has_asked.set()
        time.sleep(_RENEW_S)


def _exit_when_over(pid: int, listener: socket.socket, has_asked: threading.Event) -> None:
    """The program knocks as its first compile begins. If that is sooner, it asks for the actors itself."""
    deadline = time.monotonic() + _LONGEST_S
    while is_running(pid) and time.monotonic() < deadline:
        if select.select([listener], [], [], _POLL_S)[0]:
            listener.accept()[0].close()
            deadline = min(deadline, time.monotonic() + _AFTER_FIRST_COMPILE_S * has_asked.is_set())
    os._exit(0)
