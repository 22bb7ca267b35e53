"""Has the graphs of one call of the backend compiled side by side.

The driver looks each up and sends it. It then does whichever is next: start the kernels that actors report,
compile a graph that no actor can or will take, or load one whose kernels are built.
"""

import operator
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from raycompile.inductor.core import context
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.tasks import Compiled, Task, one_by_one
from raycompile.inductor.graphs.remote import eligibility, idle_setup, library_warmup
from raycompile.inductor.graphs.remote.eligibility import CompileHereError
from raycompile.inductor.graphs.remote.remote_graph import RemoteGraph, Stage
from raycompile.report import activity

_CHECK_S = 0.05
_LONGEST_SLEEP_S = 1.0
_ACTOR_START_S = 5.0  # The longest that pieces wait for actors to import torch.


def side_by_side(tasks: Sequence[Task]) -> list[Compiled]:
    """Call this with Inductor's options in force."""
    if (compilation := context.current()) is None or compilation.is_serial:
        return one_by_one(tasks)
    dispatch = Dispatch(compilation, tasks)
    if not dispatch.is_worth_it:
        return one_by_one(tasks)
    try:
        dispatch.send()
        return dispatch.finish(call for task in tasks for call in library_warmup.calls(task.graph))
    finally:
        dispatch.cancel()


class Dispatch:
    def __init__(self, compilation: Compilation, tasks: Sequence[Task]) -> None:
        self._compilation = compilation
        self._has_news = threading.Event()
        self._graphs = [RemoteGraph(compilation, task, self._has_news.set) for task in tasks]
        self._first_waited_at: float | None = None

    @property
    def is_worth_it(self) -> bool:
        if self._compilation.settings.patience_s:
            least_s = 0.0 if len(self._graphs) > 1 else eligibility.LEAST_S_IF_ASKED_FOR
        elif len(self._graphs) > 1 or eligibility.has_other_ranks():
            least_s = eligibility.LEAST_S_IF_SHARED
        else:
            least_s = eligibility.LEAST_S_ALONE
        return sum(graph.estimated_s for graph in self._graphs) >= least_s

    def send(self) -> None:
        """A graph that a cache has is loaded now. So are all, if the options keep them in this process."""
        try:
            eligibility.check_process(self._compilation)
        except CompileHereError as error:
            for graph in self._graphs:
                graph.compile_here(error)
            return
        for graph in reversed(self._at(Stage.NEW)):
            graph.send(has_others=len(self._graphs) > 1)

    def finish(self, idle_work: Iterable[Callable[[], None]] = ()) -> list[Compiled]:
        """``idle_work`` fills any wait for actors, and comes before taking a graph back from them."""
        idle_work = iter(idle_work)
        while any(graph.stage is not Stage.DONE for graph in self._graphs):
            self.follow()
            sent, kernels = self._at(Stage.SENT), self._compilation.builds.pending_kernels()
            # Loading waits for kernels, and meanwhile those of other graphs could not be started.
            if ready := self._at(Stage.FOR_HERE) or (
                self._at(Stage.ARRIVED) if not (sent and kernels) else ()
            ):
                ready[0].finish()
            elif sent and (work := next(idle_work, None)) is not None:
                work()
            elif not (sent and idle_setup.do_next(sent[-1].estimated_s)):
                self._await()
        return [graph.compiled for graph in self._graphs if graph.compiled is not None]

    def follow(self) -> None:
        self._has_news.clear()
        for graph in self._at(Stage.SENT):
            graph.follow()

    def cancel(self) -> None:
        for graph in self._graphs:
            graph.cancel()

    # For a compile that outlasts the backend's call.

    def has(self, stage: Stage) -> bool:
        return any(graph.stage is stage for graph in self._graphs)

    @property
    def has_news(self) -> bool:
        """Whether ``follow`` has anything to do."""
        return self._has_news.is_set()

    @property
    def is_running(self) -> bool:
        return any(graph.is_started for graph in self._at(Stage.SENT))

    @property
    def is_ready(self) -> bool:
        """Whether ``finish`` would not wait for the cluster."""
        return not self.has(Stage.SENT) and not self._compilation.builds.pending_kernels()

    def forget_real_inputs(self) -> None:
        for graph in self._graphs:
            graph.forget_real_inputs()

    def run(self, index: int, *inputs: object) -> Sequence[object]:
        """Call a task's compiled code, after ``finish``."""
        return self._graphs[index].compiled(*inputs)  # type: ignore[misc]

    def hurry(self) -> None:
        """For a caller that does its own waiting."""
        self._promote_one_graph()
        self._compilation.builds.promote(self._compilation.builds.pending_kernels())

    def _await(self) -> None:
        self._first_waited_at = self._first_waited_at or time.monotonic()
        if not self._actors_would_be_sooner(waited_s=time.monotonic() - self._first_waited_at):
            self._promote_one_graph()
        with activity.waiting("graph actors"):
            self._has_news.wait(_CHECK_S if self.has(Stage.ARRIVED) else _LONGEST_SLEEP_S)

    def _actors_would_be_sooner(self, waited_s: float) -> bool:
        """Taking a piece back holds up the others' kernels, and leaves its backward to the first step."""
        sent = self._at(Stage.SENT)
        # Actors that are starting will compile the other pieces beside the largest, which saves their time.
        if waited_s < min(_ACTOR_START_S, sum(it.estimated_s for it in sent[:-1])):
            return True
        # Or the actors that are done first can do the rest before the last is.
        running = [it.estimated_s for it in sent if it.is_started]
        queued = [it.estimated_s for it in reversed(sent) if not it.is_started]
        ends = map(operator.add, running, queued)
        return len(queued) <= len(running) and all(end <= running[-1] for end in ends)

    def _promote_one_graph(self) -> None:
        """The client gives back an awaited graph that no actor starts, so only the smallest is awaited."""
        unstarted = [it.build for it in self._at(Stage.SENT) if it.build is not None and not it.is_started]
        self._compilation.builds.promote(unstarted[:1])

    def _at(self, stage: Stage) -> list[RemoteGraph]:
        """The smallest comes first."""
        return sorted((it for it in self._graphs if it.stage is stage), key=lambda it: it.estimated_s)
