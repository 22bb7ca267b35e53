"""Whether this machine, or the container on it, can spare a helper."""

from raycompile import machine

FEWEST_CORES = 4  # For each rank. On fewer, the helper would hold up the builds.
_LEAST_BYTES = 2**30  # A container that runs out of memory may be killed as a whole.


def has_room() -> bool:
    return machine.cores_per_rank() >= FEWEST_CORES and machine.spare_bytes_per_rank() >= _LEAST_BYTES
