"""Which compiles are ours. Outside a scope every hook passes straight through."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raycompile.inductor.session import Session

_session: ContextVar["Session | None"] = ContextVar("raycompile_session", default=None)
_everywhere = False


def set_everywhere(everywhere: bool) -> None:
    global _everywhere
    _everywhere = everywhere


def is_everywhere() -> bool:
    return _everywhere


def current() -> "Session | None":
    session = _session.get()
    if session is None and _everywhere:
        from raycompile.inductor.session import Session
        from raycompile.settings import resolve

        return Session(resolve())
    return session


def enter_for_good(session: "Session") -> None:
    """For a thread that does nothing else."""
    _session.set(session)


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def entered(session: "Session") -> contextlib.AbstractContextManager[None]:
    return holding(_session, session)
