"""The settings: ``options={"raycompile.NAME": ...}``, ``configure(NAME=...)`` or ``RAYCOMPILE_NAME``."""

import difflib
import getpass
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from raycompile.errors import SettingError
from raycompile.jobs.environment import ENABLE_VARIABLE
from raycompile.jobs.protocol import ClusterSpec
from raycompile.jobs.store_spec import NO_CAP, StoreSpec
from raycompile.system.redaction import redact

OPTION_PREFIX = "raycompile."
_ENV_PREFIX = "RAYCOMPILE_"
_WAIT_WITHOUT_FALLBACK_S = 600.0
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")

SUMMARY_VARIABLE = "RAYCOMPILE_RUN_FOLDER"
"""Where ``raycompile run`` collects its processes' counters."""


def _shown(value: object) -> str:
    return repr(redact(value)) if isinstance(value, str) else redact(repr(value))


def suggestion(given: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to ``given``."""
    (nearest,) = difflib.get_close_matches(given, list(valid), n=1, cutoff=0)
    return f"The nearest valid one is {nearest!r}."


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word in _ON:
        return True
    if word in _OFF:
        return False
    raise ValueError("It must be on or off (or true, false, 1, 0).")


def _number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError("It must be a number.")
    return number


def _wait(value: object) -> float:
    if (seconds := _number(value)) < 0:
        raise ValueError("It must be a number of seconds, 0 or more.")
    return seconds


def _timeout(value: object) -> float:
    if (seconds := _number(value)) <= 0:
        raise ValueError("It must be a number of seconds above 0, or inf for no limit.")
    return seconds


def _count(value: object) -> int:
    if (number := _number(value)) < 1 or not number.is_integer():
        raise ValueError("It must be a whole number, 1 or more.")
    return int(number)


def _address(value: object) -> str:
    address = str(value).strip()
    if address.lower() in ("auto", "local"):
        return address.lower()
    host, _, port = address.removeprefix("ray://").rstrip("/").rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("It must be host:port, ray://host:port, 'auto' or 'local'.")
    return address.rstrip("/")


def _size(value: object) -> float:
    if (number := _number(str(value).lower().strip().removesuffix("gb"))) <= 0:
        raise ValueError("It must be a number of gigabytes above 0, or inf for no limit.")
    return number


def _location(value: object) -> str:
    """Parse the store's location. A ``~`` is left for the head node to expand."""
    if (given := str(value).strip()).lower() in _ON + _OFF:
        raise ValueError("It must be a folder or a URL. To turn the store on or off, set store_mode.")
    location = given.removeprefix("file://")
    return location if "://" in location or location.startswith("~") else os.path.abspath(location)


def default_record_folder() -> str:
    import platformdirs

    return str(platformdirs.user_cache_path("raycompile") / "recordings")


def _record(value: object) -> str:
    try:
        is_on = _flag(value)
    except ValueError:
        if "://" in str(value):
            raise ValueError("It must be on, off or a folder on this machine.") from None
        return os.path.abspath(os.path.expanduser(str(value).strip()))
    return default_record_folder() if is_on else ""


def _one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(suggestion(word, words))
        return word

    return parse


_STORE_FLAGS = dict.fromkeys(_OFF, "off") | dict.fromkeys(_ON, "readwrite")


def _store_mode(value: object) -> str:
    word = str(value).strip().lower().replace("-", "").replace("_", "")
    return _one_of("readwrite", "readonly", "off")(_STORE_FLAGS.get(word, word))


def _pieces(value: object) -> str:
    word = str(value).strip().lower()
    return _one_of("auto", "on", "off")("on" if word in _ON else "off" if word in _OFF else word)


def _text(value: object) -> str:
    return str(value).strip()


def _setting(default: object, parse: Callable[[object], object]) -> Any:
    """``parse`` takes what the user gave, and raises a ValueError that says what is allowed."""
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """The values in force for one compile."""

    address: str | None = _setting(None, _address)
    """The cluster: ``host:port``, ``ray://host:port``, ``auto`` or ``local``. Unset: look for one."""

    allow_unauthenticated: bool = _setting(False, _flag)
    """Use a cluster over the network although it asks for no token."""

    fallback: bool = _setting(True, _flag)
    """On: work that the cluster cannot do is done here. Off: that is an error."""

    worker_wait_s: float | None = _setting(None, _wait)
    """Seconds to wait for a worker before falling back or failing. Unset: 0, or 600 without fallback."""

    force: bool = _setting(False, _flag)
    """Use the cluster although ``TORCHINDUCTOR_COMPILE_THREADS=1``."""

    max_workers: int = _setting(64, _count)
    """The most builds that run on the cluster at once for this process."""

    compile_timeout_s: float = _setting(600.0, _timeout)
    """How long one build may run. Time in a queue does not count."""

    on_timeout: str = _setting("skip", _one_of("skip", "raise"))
    """What becomes of a tuning candidate that times out: ``skip`` it, or ``raise``."""

    backward_ahead: bool = _setting(True, _flag)
    """Let a graph actor compile a backward graph beside its forward. Off: training graphs stay here."""

    background: bool = _setting(False, _flag)
    """Run a graph eagerly until the cluster has compiled it."""

    handwritten_kernels: bool = _setting(True, _flag)
    """Under ``enable()``, also serve the Triton kernels that the program launches itself."""
    store: str = _setting("", _location)
    """A folder on the head node, or an fsspec URL. Unset: the user's cache folder on the head node."""

    pieces: str = _setting("auto", _pieces)
    """Where graphs are cut into pieces: ``auto`` where that pays, ``on`` where it is safe, or ``off``."""

    on_miss: str = _setting("compile", _one_of("compile", "raise"))
    """For a graph that no cache has: ``compile`` it, or ``raise``."""

    store_mode: str = _setting("readwrite", _store_mode)
    """``readwrite``, ``readonly`` or ``off``."""

    store_max_gb: float | None = _setting(None, _size)
    """Gives the store this size cap, unless someone has chosen a larger one. Unset: the store's own cap."""

    namespace: str = _setting("", _text)
    """Processes with the same namespace share cached graphs. Unset: the user's name."""

    progress: bool = _setting(True, _flag)
    """Show long compiles on the terminal, if there is one and this is rank 0."""

    debug: bool = _setting(False, _flag)
    """Print the debug log on standard error."""
    record: str = _setting("", _record)
    """The folder to record compiles in, for ``raycompile report``."""

    def __repr__(self) -> str:
        shown = (f"{name}={_shown(value)}" for name, value in vars(self).items())
        return f"Settings({', '.join(shown)})"

    @property
    def cluster(self) -> ClusterSpec:
        insists = self.address is None and bool(self.patience_s or self.background or not self.fallback)
        return ClusterSpec(self.address, self.allow_unauthenticated, insists)

    def store_spec(self, tag: str = "", job: str = "") -> StoreSpec | None:
        if self.store_mode == "off":
            return None
        return StoreSpec(self.store, self.store_mode == "readwrite", self.store_max_bytes, tag, job)

    @property
    def store_max_bytes(self) -> int | None:
        return None if self.store_max_gb is None else int(min(self.store_max_gb * 1e9, NO_CAP))

    @property
    def namespace_or_user(self) -> str:
        try:
            return self.namespace or getpass.getuser()
        except (KeyError, OSError):  # A container's user often has no name.
            return str(os.getuid())

    @property
    def patience_s(self) -> float:
        """``worker_wait_s``, with its default filled in."""
        if self.worker_wait_s is not None:
            return self.worker_wait_s
        return 0.0 if self.fallback else _WAIT_WITHOUT_FALLBACK_S


_PARSERS = {it.name: it.metadata["parse"] for it in fields(Settings)}
OPTION_NAMES = tuple(OPTION_PREFIX + name for name in _PARSERS)

_configured: dict[str, object] = {}


def _parse(given: Mapping[str, object], spell: Callable[[str], str]) -> dict[str, object]:
    """Check the values that are set. ``spell`` writes a name the way the user wrote it."""
    parsed = {}
    for name, value in given.items():
        if name not in _PARSERS:
            hint = suggestion(spell(name), map(spell, _PARSERS))
            raise SettingError(f"Unknown setting {spell(name)!r}. {hint}")
        if value is None or not str(value).strip():
            continue
        try:
            parsed[name] = _PARSERS[name](value)
        except ValueError as error:
            raise SettingError(f"Bad value {_shown(value)} for {spell(name)}. {error}") from None
    return parsed


def misspelt_variables() -> list[tuple[str, str]]:
    """Environment variables that look like ours and are not, each with a hint."""
    valid = [ENABLE_VARIABLE, SUMMARY_VARIABLE, *(_ENV_PREFIX + name.upper() for name in _PARSERS)]
    ours = [name for name in os.environ if name.upper().startswith(_ENV_PREFIX) and os.environ[name].strip()]
    # Kubernetes sets variables like these for a service that is named after us.
    wrong = [name for name in ours if name not in valid and not re.search(r"_PORT(_|$)|_SERVICE_", name)]
    return [(name, suggestion(name.upper(), valid)) for name in wrong]


def check_enable_variable() -> None:
    try:
        _flag(value := os.environ.get(ENABLE_VARIABLE, "1"))
    except ValueError as error:
        raise SettingError(f"Bad value {value!r} for {ENABLE_VARIABLE}. {error}") from None


def configure(**settings: object) -> None:
    """Set this process's defaults. They beat the environment; ``None`` unsets one."""
    parsed = _parse(settings, str)
    for name in settings.keys() - parsed.keys():
        _configured.pop(name, None)
    _configured.update(parsed)


def resolve(options: Mapping[str, object] | None = None) -> Settings:
    """The settings in force, given ``torch.compile``'s ``raycompile.*`` options."""
    from_env = {name: os.environ.get(_ENV_PREFIX + name.upper()) for name in _PARSERS}
    from_options = {
        name.removeprefix(OPTION_PREFIX).replace("-", "_"): value for name, value in (options or {}).items()
    }
    values = _parse(from_env, lambda name: _ENV_PREFIX + name.upper())
    values |= _configured
    values |= _parse(from_options, lambda name: OPTION_PREFIX + name)
    return Settings(**values)  # type: ignore[arg-type]  # Each parser returns its field's type.
