"""What torch logs, warns and prints on a graph actor. It comes back with the result, and is shown here."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch._logging import _internal, structured
from torch.utils._pytree import tree_map_only

# The asker logs a graph's code itself, as it loads it. The other records are about the actor's own process.
_NOT_SENT = ("__output_code", "inductor_output_code", "str", "chromium_event")
_RECORD_FIELDS = ("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName")

_shown: dict[Any, Any] = {}
"""Each piece of a graph may give the same warning."""


class LogSettings(NamedTuple):
    levels: tuple[tuple[str, int], ...] = ()
    artifacts: tuple[str, ...] = ()
    is_traced: bool = False

    @classmethod
    def here(cls) -> "LogSettings":
        state = _internal.log_state
        levels, artifacts = tuple(sorted(state.get_log_level_pairs())), tuple(sorted(state.artifact_names))
        return cls(levels, artifacts, bool(os.environ.get("TORCH_TRACE")))


class _Logged(NamedTuple):
    fields: dict[str, object]

    def show(self) -> None:
        record = logging.makeLogRecord(self.fields)
        if record.levelno < logging.WARNING or _shown.setdefault(record.msg, record) is record:
            logging.getLogger(record.name).handle(record)


class _FileName(str):
    """A trace numbers the files of its stacks, and only the asker knows the numbers."""


class _Traced(NamedTuple):
    name: str
    metadata: object
    payload: str | None

    def show(self) -> None:
        metadata = tree_map_only(_FileName, lambda it: structured.intern_string(str(it)), self.metadata)
        _internal.trace_structured(self.name, lambda: metadata, payload_fn=lambda: self.payload)


class _Warned(NamedTuple):
    message: str
    category: type[Warning]
    file: str
    line: int

    def show(self) -> None:
        warnings.warn_explicit(*self, registry=_shown)


class _Printed(NamedTuple):
    text: str

    def show(self) -> None:
        print(self.text, end="", file=sys.stderr)


Output = _Logged | _Traced | _Warned | _Printed


@contextlib.contextmanager
def captured(settings: LogSettings | None) -> Iterator[list[Output]]:
    """On an actor. The list is whole once the block has ended. Without settings, nothing is captured."""
    output: list[Output] = []
    if settings is None:
        yield output
        return

    def keep(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger is _internal.trace_log:
            name, metadata = next(iter(vars(record)["metadata"].items()))
            if name not in _NOT_SENT and vars(record)["payload"] != "":
                output.append(_Traced(name, metadata, vars(record)["payload"]))
        elif logger.name.startswith("torch") and logger.name.rpartition(".")[2] not in _NOT_SENT:
            fields = {name: getattr(record, name) for name in _RECORD_FIELDS}
            output.append(_Logged(fields | {"msg": logging.Formatter().format(record)}))

    _internal._set_log_state(_internal.LogState(dict(settings.levels), set(settings.artifacts)))
    _internal._init_logs()
    _internal.trace_log.handlers[:] = [logging.NullHandler()] * settings.is_traced
    with (
        mock.patch.object(logging.Logger, "callHandlers", keep),
        mock.patch.object(structured, "intern_string", _FileName),
        warnings.catch_warnings(record=True) as warned,
        contextlib.redirect_stderr(io.StringIO()) as printed,
    ):
        yield output
    output += (_Warned(str(it.message), it.category, it.filename, it.lineno) for it in warned)
    output += [_Printed(printed.getvalue())] if printed.getvalue() else []
