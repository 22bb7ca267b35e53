"""When workers are asked for, given what the store has said of the frame."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from raycompile.frontend.warmup.requests import Warmup
from raycompile.jobs.store_spec import StoreSpec


@pytest.mark.parametrize(
    ("location", "kind", "waits"),
    [("", "graph", False), ("", "triton", True), ("s3://bucket", "graph", True)],
)
@pytest.mark.parametrize("mark", [None, b"seen"])
def test_only_graph_actors_go_ahead_of_the_heads_store(location, kind, waits, mark):
    asked, answer = [], Future()
    compilation = SimpleNamespace(
        store=SimpleNamespace(spec=StoreSpec(location, True, 2**30)),
        builds=SimpleNamespace(client=SimpleNamespace(call=lambda _: answer, warm=asked.append)),
        settings=SimpleNamespace(max_workers=8),
    )
    warmup = Warmup(compilation, "frame")
    warmup.start_workers(SimpleNamespace(kind=kind), count=1)
    assert len(asked) == (not waits)

    answer.set_result(mark)
    assert len(asked) == (not waits or not mark)

    asked.clear()
    warmup.start_workers(SimpleNamespace(kind=kind), count=4)
    assert len(asked) == (not mark)
