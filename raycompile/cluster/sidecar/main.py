"""The process that talks to Ray for one client, and writes the client's files.

Ray ends its drivers when the head or their node dies, and takes over their signal handlers. So the driver
is this process, never the user's. It recovers from nothing: on any trouble it says why and exits, and the
client starts another.
"""

import contextlib
import os
import queue
import signal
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
from raycompile.cluster.sidecar.results import Results
from raycompile.cluster.sidecar.store_access import StoreAccess
from raycompile.cluster.sidecar.store_answers import StoreAnswers
from raycompile.jobs import archive
from raycompile.jobs.protocol import (
    AlarmSet,
    Call,
    Cancel,
    ClusterSpec,
    Finished,
    Lost,
    NoClusterFound,
    Notice,
    Promote,
    Request,
    StartWorkers,
    StoreTrouble,
    Submit,
)
from raycompile.jobs.questions import Measure
from raycompile.jobs.toolchain import MismatchError, Toolchain
from raycompile.jobs.trial import Trial
from raycompile.system import machine
from raycompile.workers.process import build_aside
from raycompile.workers.template import PRIVATE_NODE, Template

_T = TypeVar("_T")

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
        self._store = StoreAccess(lambda cause: self._notify([StoreTrouble(cause)]))
        self._is_private: Future[bool] = Future()
        self._answers = StoreAnswers(self._store, self._notify, self._need_the_cluster, self._is_private)
        self._results = Results(self._store, self._notify, self._outbox.put)
        self._installers = ThreadPoolExecutor(4)
        self._cluster: Connection | None = None
        self._is_needed = threading.Event()
        self._has_much_work = threading.Event()
        self._may_start = threading.Event()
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
                        self._results.expect(request)
                    elif isinstance(request, StartWorkers):
                        if request.is_worth_a_cluster:
                            self._has_much_work.set()
                        self._is_private.add_done_callback(partial(self._prepare_if_here, request))
                    elif isinstance(request, Cancel):
                        self._results.forget(request.ticket)
                    elif isinstance(request, Call) and isinstance(request.question, Measure):
                        request = replace(request, question=_with_binary(request.question))
                    elif isinstance(request, Call) and self._answers.serve(request):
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

    def _look_up(self) -> None:
        """Answers what the store can, and passes on the rest in order."""
        while True:
            batch = _next_batch(self._inbox, _MOST_LOOK_UPS)
            served = self._answers.install_stored([it for it in batch if isinstance(it, Submit)])
            for request in batch:
                if isinstance(request, Submit) and request.ticket in served:
                    self._results.forget(request.ticket)
                    continue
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
                    self._results.forget(notice.ticket)
                    passed_on.append(notice)
                else:
                    self._installers.submit(self._or_give_up, partial(self._results.install, notice))
            self._notify(passed_on)


def _next_batch(requests: "queue.SimpleQueue[_T]", most: int) -> list[_T]:
    batch = [requests.get()]
    while not requests.empty() and len(batch) < most:
        batch.append(requests.get())
    return batch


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
