"""The compile actor: one CPU slot, and the builders that use it."""

import ray

from raycompile.jobs.job import Job, Outcome
from raycompile.jobs.toolchain import Toolchain
from raycompile.workers.builder import Builder

# A graph can mix Triton and C++, and two jobs with different settings can share a cluster.
_BUILDERS_KEPT = 2


class CompileActor:
    def __init__(self) -> None:
        self._builders: dict[Toolchain, Builder] = {}

    def prepare(self, toolchain: Toolchain) -> tuple[str, Outcome | None]:
        """This node's id, and what keeps it from building with ``toolchain``, if anything."""
        return ray.get_runtime_context().get_node_id(), self._builder(toolchain).prepare()

    def build(self, job: Job, timeout_s: float) -> tuple[Outcome, bytes]:
        return self._builder(job.toolchain).build(job, timeout_s)

    def ping(self) -> None:
        """Answered on a second thread, even during a build."""

    def _builder(self, toolchain: Toolchain) -> Builder:
        builder = self._builders.pop(toolchain, None) or Builder(toolchain)
        if len(self._builders) == _BUILDERS_KEPT:
            self._builders.pop(next(iter(self._builders))).close()
        self._builders[toolchain] = builder
        return builder
