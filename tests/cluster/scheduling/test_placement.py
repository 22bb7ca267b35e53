from collections import Counter

import pytest

from raycompile.cluster.scheduling import placement

GB = 10**9


@pytest.mark.parametrize(
    ("cpus", "memory", "expected"),
    [(16, 128 * GB, 8), (16, 9 * GB, 4), (1, 8 * GB, 1), (0, 128 * GB, 0), (64, GB, 0)],
)
def test_a_nodes_cores_and_memory_bound_its_graph_actors(cpus, memory, expected):
    assert placement.room_on_node(cpus, memory, bytes_each=GB) == expected


def test_the_emptiest_nodes_are_filled_first_and_none_beyond_its_room():
    room = {"a": 4, "b": 2, "c": 0}
    assert placement.spread(2, room) == ["a", "a"]
    assert Counter(placement.spread(4, room)) == {"a": 3, "b": 1}
    assert Counter(placement.spread(99, room)) == {"a": 4, "b": 2}
