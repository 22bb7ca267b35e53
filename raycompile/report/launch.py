"""This process's place in a job of torchrun, Slurm or MPI."""

import os

_RANKS_HERE = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def rank() -> int:
    return _number("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK") or 0


def ranks_here() -> int:
    """Those that share this process's cores. Slurm gives each of its tasks cores of its own."""
    return _number(*_RANKS_HERE) or 1


def has_several_nodes() -> bool:
    ranks = _number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
    here = _number(*_RANKS_HERE)
    if ranks is not None and here is not None:
        return ranks > here
    return (_number("SLURM_STEP_NUM_NODES") or 1) > 1
