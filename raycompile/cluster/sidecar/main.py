"""The process that talks to Ray for one client, and writes the client's files.

Ray ends its drivers when the head or their node dies, and takes over their signal handlers. So the driver
is this process, never the user's. It recovers from nothing: on any trouble it says why and exits, and the
client starts another.
"""

import contextlib
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import connection
from pathlib import Path
from typing import NoReturn, TypeVar

from raycompile.cluster.sidecar import private_instance
from raycompile.cluster.sidecar.connect import Connection, release
from raycompile.cluster.sidecar.discovery import NoClusterError
from raycompile.cluster.sidecar.store_access import StoreAccess
from raycompile.jobs import archive
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.protocol import (
    AlarmSet,
    Call,
    Cancel,
    ClusterSpec,
    Finished,
    Lost,
    NoClusterFound,
    Notice,
    NotStored,
    Promote,
    Reply,
    Request,
    Requeued,
    StartWorkers,
    StoreTrouble,
    Submit,
)
from raycompile.jobs.questions import CountMissing, Fetch, Measure, Prefetch, Put, StoreInfo
from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.jobs.toolchain import MismatchError, Toolchain
from raycompile.jobs.trial import Trial
from raycompile.system import machine
from raycompile.workers.process import build_aside
from raycompile.workers.template import PRIVATE_NODE, Template

_T = TypeVar("_T")

# The limits for each try at fetching a result. The first is short, since the node that holds the result may
# have frozen, and another can build it again. The second is for a result that is slow to arrive, and for a
# graph, which may be large and takes long to compile again.
_FETCH_S = 15.0, 100.0

_SEND_S = 120.0
_HOLD_TEMPLATE_S = 30.0
_GOODBYE_S = 1.0
_LAST_WRITES_S = 5.0
_LEAVING_S = _GOODBYE_S + _LAST_WRITES_S
_MOST_LOOK_UPS = 256

MOST_A_CALL = 64
"""The most requests in one call. Short calls keep other clients' polls from timing out behind them."""


class Sidecar:
    """Relays between one client and the coordinator, answering from the store where it can."""

    def __init__(self, client: connection.Connection) -> None:
        self._client = client
        self._sending = threading.Lock()
        self._leaving = threading.Lock()
        # Requests go from the inbox, past the store, to the outbox. None follows the client's last one.
        self._outbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._has_forwarded_all = threading.Event()
        self._refetched: set[int] = set()
        self._store = StoreAccess(lambda cause: self._notify([StoreTrouble(cause)]))
        self._readers = ThreadPoolExecutor(8)
        self._submits: dict[int, Submit] = {}
        self._installers = ThreadPoolExecutor(4)
        self._cluster: Connection | None = None
        self._is_needed = threading.Event()
        self._has_much_work = threading.Event()
        self._may_start = threading.Event()
        self._is_private: Future[bool] = Future()
        self._prepared: set[object] = set()

    def run(self) -> None:
        self._or_give_up(self._run)

    def _run(self) -> None:
        hello = self._client.recv()
        if hello.retry_after_s is not None:
            self._store.use_head(None)
        for work in (self._read_client, self._look_up):
            threading.Thread(target=self._or_give_up, args=[work], daemon=True).start()
        time.sleep(hello.retry_after_s or 0)
        self._store.wants_the_head.wait()  # A run that the store serves whole has nothing to do with Ray.
        self._cluster = cluster = Connection(hello, self._deadline, partial(self._on_found, hello.cluster))
        self._store.use_head(cluster.store_service)
        threading.Thread(target=self._or_give_up, args=[partial(self._forward, cluster)], daemon=True).start()
        self._poll(cluster)

    def _on_found(self, cluster: ClusterSpec, is_private: bool) -> None:
        """Put off starting a private instance until a request comes that the store cannot answer."""
        is_by_default = is_private and cluster.address is None
        awaited = self._needed_for_a_start() if is_by_default and not cluster.insists else None
        if is_by_default:
            self._notify([NoClusterFound(starts_one=awaited is None)])
        self._is_private.set_result(is_private)
        if is_private:
            self._store.use_head(None)
            if awaited is not None:
                awaited.wait()
                self._notify([NoClusterFound(starts_one=True)])
            self._may_start.set()
            self._is_needed.wait()

    def _needed_for_a_start(self) -> threading.Event | None:
        """With few cores, Ray's start would slow a small compile. With none to spare, it would slow any."""
        if not machine.has_spare_cores():
            return threading.Event()
        has_reason = self._has_much_work.is_set() or private_instance.is_running(release())
        return self._has_much_work if machine.has_few_cores() and not has_reason else None

    def _need_the_cluster(self) -> None:
        self._is_needed.set()
        self._store.wants_the_head.set()

    def _or_give_up(self, work: Callable[[], None]) -> None:
        try:
            work()
        except NoClusterError as error:
            self._give_up(str(error))
        except Exception as error:
            traceback.print_exc()
            self._give_up(f"{type(error).__name__}: {error}")

    def _give_up(self, cause: str) -> NoReturn:
        self._notify([Lost(cause)])
        if self._cluster is None:
            self._store.use_head(None)
            self._store.finish(_LAST_WRITES_S)
        # Once we have left, the coordinator refuses our calls. The last writes to the store must go on.
        self._leaving.acquire()
        os._exit(1)

    @contextlib.contextmanager
    def _deadline(self, seconds: float, cause: str) -> Iterator[None]:
        cause = f"{cause} in {seconds:.0f} s"
        self._notify(AlarmSet(cause))
        timer = threading.Timer(seconds, self._give_up, [cause])
        timer.start()
        # Ray holds the interpreter lock while it waits for its node. Then only the kernel can end us.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds + _LEAVING_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            timer.cancel()

    def _notify(self, notices: list[Notice] | AlarmSet) -> None:
        with self._sending, contextlib.suppress(OSError):  # _read_client deals with a client that has gone.
            self._client.send(notices)

    def _read_client(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for request in self._client.recv():
                    if isinstance(request, Submit):
                        self._submits[request.ticket] = request
                    elif isinstance(request, StartWorkers):
                        if request.is_worth_a_cluster:
                            self._has_much_work.set()
                        self._is_private.add_done_callback(partial(self._prepare_if_here, request))
                    elif isinstance(request, Cancel):
                        self._submits.pop(request.ticket, None)
                    elif isinstance(request, Call) and isinstance(request.question, Measure):
                        request = replace(request, question=_with_binary(request.question))
                    elif isinstance(request, Call) and self._serve(request):
                        continue
                    self._inbox.put(request)
        self._shut_down()

    def _prepare_if_here(self, request: StartWorkers, is_private: Future[bool]) -> None:
        """A private instance's only node is this machine, so its slow set-up need not wait for Ray."""
        subject = request.header.key if request.header else request.toolchain
        if not is_private.result() or subject in self._prepared:
            return
        self._prepared.add(subject)
        if request.header is not None:
            build_aside(request.header)
        elif request.toolchain.kind == "graph":
            threading.Thread(target=self._hold_template, args=[request.toolchain], daemon=True).start()

    def _hold_template(self, toolchain: Toolchain) -> None:
        """Until the graph actors have taken over."""
        self._may_start.wait()
        with (
            contextlib.suppress(OSError, MismatchError),
            contextlib.closing(Template(toolchain, PRIVATE_NODE)),
        ):
            time.sleep(_HOLD_TEMPLATE_S)

    def _serve(self, call: Call) -> bool:
        """Answer the call if it is a question for the store. Returns whether it was."""
        match call.question:
            case Put(spec, name, value, may_replace):
                self._store.put(spec, name, value, may_replace)
                self._notify([Reply(call.number)])
            case Fetch(spec, name):
                self._readers.submit(self._fetch, call.number, spec, name)
            case CountMissing(spec, names):
                self._readers.submit(self._count_missing, call.number, spec, names)
            case Prefetch(spec, names):
                reading = self._readers.submit(self._prefetch, spec, names)
                reading.add_done_callback(lambda _: self._notify([Reply(call.number)]))
            case StoreInfo(spec, with_a_write):
                self._readers.submit(
                    lambda: self._notify([Reply(call.number, self._store.info(spec, with_a_write))])
                )
            case _:
                return False
        return True

    def _fetch(self, number: int, spec: StoreSpec, name: Name) -> None:
        (value,) = self._store.get(spec, [name])
        is_known = value is not None or self._store.is_readable(spec)
        self._notify([Reply(number, value, error="" if is_known else "the store cannot be read")])

    def _count_missing(self, number: int, spec: StoreSpec, names: tuple[Name, ...]) -> None:
        try:
            self._store.wants_the_head.set()
            reply = Reply(number, self._store.count_missing(spec, names, self._is_private.result()))
        except Exception as error:  # A store can fail in any way.
            reply = Reply(number, error=str(error) or repr(error))
        self._notify([reply])

    def _prefetch(self, spec: StoreSpec, names: tuple[Name, ...]) -> None:
        if not self._store.prefetch(spec, names):
            self._need_the_cluster()  # Timings are missing, and ranks agree on them through the coordinator.

    def _look_up(self) -> None:
        """Answers what the store can, and passes on the rest in order."""
        while True:
            batch = _next_batch(self._inbox, _MOST_LOOK_UPS)
            submits = [request for request in batch if isinstance(request, Submit)]
            served: set[int] = set()
            for spec in {submit.store for submit in submits if submit.store is not None}:
                wanted = [submit for submit in submits if submit.store == spec]
                values = self._store.get(spec, [submit.job.name_in(spec) for submit in wanted])
                hits = {
                    submit.ticket: archive.cost(value)
                    for submit, value in zip(wanted, values, strict=True)
                    if value is not None and _installed(submit, value)
                }
                built = Outcome(Verdict.BUILT, socket.gethostname())
                self._notify([Finished(it, built, from_store=True, stored_s=hits[it]) for it in hits])
                self._notify([NotStored(submit.ticket) for submit in wanted if submit.ticket not in hits])
                served |= hits.keys()
            for request in batch:
                if isinstance(request, Submit) and request.ticket in served:
                    self._submits.pop(request.ticket, None)
                else:
                    if isinstance(request, Submit) and request.store is not None:
                        # The coordinator never opens the store, and others may share the cluster.
                        request = replace(request, store=request.store.without_secrets())
                    self._outbox.put(request)
                    if not isinstance(request, Promote | Cancel | None):
                        self._need_the_cluster()

    def _shut_down(self) -> NoReturn:
        threading.Timer(_LEAVING_S, os._exit, [0]).start()
        self._leaving.acquire()
        if self._cluster is None:
            self._store.finish(_LAST_WRITES_S - _GOODBYE_S)
            self._store.use_head(None)  # What has waited for the cluster so far is kept on this machine.
            self._store.finish(_GOODBYE_S)
        else:
            import ray

            self._inbox.put(None)
            self._has_forwarded_all.wait(_GOODBYE_S)
            with contextlib.suppress(Exception):
                left = self._cluster.coordinator.leave.remote(self._cluster.client)
                self._store.finish(_LAST_WRITES_S)
                ray.get(left, timeout=_GOODBYE_S)
                self._installers.shutdown(cancel_futures=True)
                ray.shutdown()
        os._exit(0)

    def _forward(self, cluster: Connection) -> None:
        """Send requests to the coordinator one call at a time, which keeps their order and batches them."""
        import ray

        while True:
            batch = _next_batch(self._outbox, MOST_A_CALL)
            if requests := [request for request in batch if request is not None]:
                ray.get(cluster.coordinator.send.remote(cluster.client, requests), timeout=_SEND_S)
            if len(requests) < len(batch):
                self._has_forwarded_all.set()

    def _poll(self, cluster: Connection) -> None:
        import ray

        while True:
            passed_on = []
            for notice in ray.get(cluster.coordinator.poll.remote(cluster.client)):
                if not isinstance(notice, Finished):
                    passed_on.append(notice)
                elif notice.archive is None:
                    self._submits.pop(notice.ticket, None)
                    passed_on.append(notice)
                else:
                    self._installers.submit(self._or_give_up, partial(self._install, notice))
            self._notify(passed_on)

    def _install(self, finished: Finished) -> None:
        import ray
        from ray.exceptions import RayError

        if (submit := self._submits.get(finished.ticket)) is None:
            return
        outcome, is_last_try = finished.outcome, submit.ticket in self._refetched
        self._refetched.discard(submit.ticket)
        try:
            timeout_s = _FETCH_S[is_last_try or submit.job.is_graph]
            files = ray.get(finished.archive, timeout=timeout_s)[finished.position]
        except RayError as error:
            if not is_last_try:
                self._refetched.add(submit.ticket)
                self._notify([Requeued(submit.ticket)])
                self._outbox.put(replace(submit, store=None))  # Or it would get the same reference again.
                return
            detail = f"Its result did not arrive, in two tries ({type(error).__name__})."
            outcome = Outcome(Verdict.LOST, outcome.host, detail=detail)
        else:  # An OSError from Ray means that this process's node has died, so it ends the process.
            try:
                archive.install(files, submit.destination)
                if (
                    submit.store is not None
                    and outcome.may_store
                    and (finished.is_late or not finished.joined)
                ):
                    self._store.put(
                        submit.store,
                        submit.job.name_in(submit.store),
                        archive.with_cost(files, outcome.seconds),
                    )
            except (OSError, archive.ArchiveError) as error:
                detail = f"Cannot install the result: {error}"
                outcome = Outcome(Verdict.UNABLE, socket.gethostname(), detail=detail)
        self._submits.pop(finished.ticket, None)
        self._notify([replace(finished, outcome=outcome, archive=None)])


def _next_batch(requests: "queue.SimpleQueue[_T]", most: int) -> list[_T]:
    batch = [requests.get()]
    while not requests.empty() and len(batch) < most:
        batch.append(requests.get())
    return batch


def _installed(submit: Submit, files: bytes) -> bool:
    with contextlib.suppress(OSError, archive.ArchiveError):
        archive.install(files, submit.destination)
        return True
    return False


def _with_binary(measure: Measure) -> Measure:
    """Attach the kernel's binary. Read here, since in the busy driver each system call waits for the GIL."""
    trial = measure.job.build
    assert isinstance(trial, Trial)
    with contextlib.suppress(OSError):  # Without it, the tuning actor builds the kernel again.
        if trial.entry:
            files = [Path(trial.entry, trial.function[:150] + suffix) for suffix in (".cubin", ".json")]
            trial = replace(trial, binary=archive.pack({file.name: file.read_bytes() for file in files}))
    return replace(measure, job=replace(measure.job, build=trial))


def _exit_with_parent(parent: int) -> None:
    """Exit when the client's process does. A fork made outside Python can keep its connection open."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_LEAVING_S)
    os._exit(0)


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    Sidecar(connection.Connection(fd)).run()
