"""The backward graph's helper process. It takes the GPUs' facts and a graph's snapshot, and builds nothing.

It sends Inductor's key for the graph, then each Triton kernel as codegen emits it, and last the graph.
"""

import contextlib
import os
import pickle
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from raycompile.inductor.compat.hook import Hook
from raycompile.inductor.core.gc_thresholds import collecting_less

_ASYNC = "torch._inductor.async_compile:AsyncCompile."
_CODECACHE = "torch._inductor.codecache:"


class _Outdated(BaseException):
    """A later snapshot has come."""


def main(fd: int) -> None:
    with contextlib.suppress(OSError):  # If memory runs out, this process is the one to go.
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection = Connection(fd)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    with collecting_less():
        if (gpus := pickle.loads(inbox.get())) is not None:
            gpus.fake_cuda()
        from raycompile.inductor.graphs.backward import snapshot

        for hook in _hooks(lambda kind, news: connection.send((kind, pickle.dumps(news))), inbox.empty):
            hook.install()
        _warm_up()
        while True:
            with contextlib.suppress(_Outdated):
                snapshot.compile_snapshot(inbox.get())


def _listen(connection: Connection, inbox: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv_bytes())
    os._exit(0)


def _warm_up() -> None:
    """The driver is still tracing."""
    from torch._inductor import codecache
    from torch._inductor.codegen import common
    from torch._inductor.fx_passes import post_grad

    common.init_backend_registration()
    post_grad.lazy_init()
    codecache.torch_key()


def _hooks(send: Callable[[str, object], None], is_latest: Callable[[], bool]) -> list[Hook]:
    from raycompile.inductor.graphs import donated_buffers
    from raycompile.inductor.graphs.backward.device_facts import refuse, unanswered

    def check_is_latest() -> None:
        if not is_latest():
            raise _Outdated

    def look_up(_original: Any, key: str, *args: object, **kwargs: object) -> Any:
        send("key", key)
        return None, {"cache_state": "miss"}

    def lower(original: Callable[..., Any], *args: object) -> Any:
        check_is_latest()
        return original(*args)

    def build(
        _original: Any, _compiler: Any, name: str, source: str, *args: object, **kwargs: object
    ) -> None:
        send("kernel", (name, source))

    def load(_original: Any, _cls: Any, key: str, path: str, *args: object, **kwargs: object) -> Any:
        """The graph's own module is the one with constants."""
        return SimpleNamespace(call=None, __file__=path) if "attrs" in kwargs else refuse("kernels to load")

    def signpost(_original: Any, category: str, name: str, parameters: object) -> None:
        send("memory", (category, name, parameters))

    def generate(original: Callable[..., Any], *args: object, **kwargs: object) -> None:
        graph = original(*args, **kwargs)
        check_is_latest()
        if unanswered:
            raise LookupError(f"codegen asked for {unanswered[0]}")
        graph.prepare_for_serialization()
        send("graph", graph)
        os._exit(0)  # Inductor would save the graph without its kernels.

    return [
        donated_buffers.HELPERS_HOOK,
        Hook(_ASYNC + "wakeup", (), lambda *_: None),
        Hook(_ASYNC + "use_process_pool", (), lambda *_: True),
        Hook(_ASYNC + "triton", ("self", "kernel_name", "source_code"), build),
        Hook(_CODECACHE + "PyCodeCache.load_by_key_path", ("cls", "key", "path"), load),
        Hook(_CODECACHE + "FxGraphCache.load_with_key", ("key",), look_up),
        Hook("torch._inductor.graph:GraphLowering.run_node", ("self", "n"), lower),
        Hook("torch._inductor.memory:signpost_event", ("category", "name", "parameters"), signpost),
        Hook("torch._inductor.compile_fx:fx_codegen_and_compile", (), generate),
    ]
