"""What to tell the user about a job that was not built."""

import re
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

from raycompile.client.ticket import BuildInProcessError, BuildRequest, RejectedKernelError
from raycompile.errors import ClusterUnavailableError, CompileTimeoutError, WorkerCrashError
from raycompile.jobs import replay_file
from raycompile.jobs.job import Outcome, Verdict

REASONS = {
    Verdict.CRASHED: "worker_crashed",
    Verdict.TIMED_OUT: "worker_timed_out",
    Verdict.LOST: "worker_lost",
    Verdict.REJECTED: "worker_failed",
    Verdict.UNABLE: "worker_failed",
    Verdict.UNFIT: "worker_failed",
}

PROCESS_LIMIT = "process_limit"

# How Python, shells, compilers and thread libraries report a fork or a thread that Linux refused.
_REFUSED = re.compile(r"Resource temporarily unavailable|can't start new thread|[Cc]an(not|'t) fork")


def met_process_limit(outcome: Outcome) -> bool:
    """Whether the build failed to start a process or thread, which is not the kernel's fault."""
    return _REFUSED.search(outcome.detail) is not None


def summary(outcome: Outcome) -> str:
    lines = outcome.detail.strip().splitlines() or [outcome.verdict.value]
    return lines[0] if outcome.verdict is Verdict.CRASHED else lines[-1]


def without_fallback(cause: str) -> ClusterUnavailableError:
    return ClusterUnavailableError(
        f"{cause.rstrip('.')}. With `fallback` on, this would be built here instead."
    )


def error_for(request: BuildRequest, failures: Sequence[Outcome]) -> Exception:
    """The error that ends a job after these tries."""
    last = failures[-1]
    if last.verdict is Verdict.REJECTED and not met_process_limit(last):
        return RejectedKernelError(last)
    # If the last try says nothing of the kernel, an earlier one may still show that it is dangerous.
    for outcome in reversed(failures):
        if met_process_limit(outcome):
            continue
        if outcome.verdict is Verdict.CRASHED:
            what = f"Building {request.job.name} crashed every process that tried it"
            return WorkerCrashError(_explain(what, request, outcome, failures))
        if outcome.verdict is Verdict.TIMED_OUT:
            limit = request.settings.compile_timeout_s
            what = f"Building {request.job.name} took longer than compile_timeout_s={limit:g}"
            return CompileTimeoutError(_explain(what, request, outcome, failures))
    if request.settings.fallback:
        return BuildInProcessError(PROCESS_LIMIT if met_process_limit(last) else "needs_this_process")
    return without_fallback(f"Node {last.host} could not build {request.job.name}:\n{last.detail.strip()}")


def _explain(what: str, request: BuildRequest, outcome: Outcome, failures: Sequence[Outcome]) -> str:
    nodes = ", then ".join(dict.fromkeys(failure.host for failure in failures))
    lines = [f"{what}, on node {nodes}."]
    advice = "To debug it, set TORCHINDUCTOR_COMPILE_THREADS=1, which builds in your own process"
    try:
        file, source = replay_file.save(request.job, Path(request.failures_folder))
        lines += [f"Its source is saved as {source}", f"{advice}, or run:"]
        lines += [f"    raycompile replay {shlex.quote(str(file))}"]
    except OSError as error:
        lines += [f"Its source could not be saved: {error}", f"{advice}."]
    lines += ["The worker's last output:", textwrap.indent(outcome.detail or "(none)", "    ")]
    return "\n".join(lines)
