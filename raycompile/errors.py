"""The errors that raycompile raises. torch wraps them, and keeps them as ``inner_exception``."""

from concurrent.futures.process import BrokenProcessPool


class RaycompileError(Exception):
    """The base of every error of raycompile's own."""


class SettingError(RaycompileError, ValueError):
    """An option or setting is unknown, or its value is bad."""


class ClusterUnavailableError(RaycompileError):
    """The cluster cannot do a piece of work, and ``fallback`` is off."""


class CompileTimeoutError(RaycompileError):
    """A build ran for longer than ``compile_timeout_s``."""


class WorkerCrashError(RaycompileError, BrokenProcessPool):
    """A kernel killed every process that tried to build it."""
