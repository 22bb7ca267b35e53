"""Where graph actors go.

They hold none of Ray's CPUs, so that one which is kept warm can never keep a kernel from being built. Instead
a node has room for one to every two of its CPUs, within half of its memory.
"""

import heapq
from collections.abc import Mapping


def room_on_node(cpus: int, memory_bytes: float, bytes_each: int) -> int:
    """The other half of the cores builds the kernels that graph actors report."""
    return min(max(cpus // 2, 1), int(memory_bytes // (2 * bytes_each))) if cpus else 0


def spread(count: int, room: Mapping[str, int]) -> list[str]:
    """A node for each of ``count`` new actors, or for as many as fit. The emptiest nodes go first."""
    places = ((left, node) for node, most in room.items() for left in range(1, most + 1))
    return [node for _, node in heapq.nlargest(count, places)]
