"""The ``debug`` setting, for a program that sets up no logging of its own."""

import logging

from raycompile.system import machine

_log = logging.getLogger("raycompile")
_handler = logging.StreamHandler()


def show(is_on: bool) -> None:
    """While it is on, the program's own handlers get none of our messages, so that none is printed twice."""
    if is_on == (_handler in _log.handlers):
        return
    _handler.setFormatter(logging.Formatter(f"%(asctime)s rank {machine.rank()} %(name)s: %(message)s"))
    (_log.addHandler if is_on else _log.removeHandler)(_handler)
    _log.setLevel(logging.DEBUG if is_on else logging.NOTSET)
    _log.propagate = not is_on
