"""What a node must have for a graph actor. For a GPU this imports none of Inductor's slow modules."""

import os
from dataclasses import replace

from raycompile.graph.remote import target
from raycompile.jobs import environment
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain

# torch, and the fork that does a job.
_ACTOR_BYTES = 2**30

# torch's Python source is compared for each job. Hashing it takes too long to do before actors are asked for.
_FACTS = ("torch", "torch build", "Python version")


def describe(gpu: int | None) -> Toolchain:
    """For the GPU with this index, or else for the CPU, which C++ asks behind Inductor's back."""
    env = environment.travelling("graph", os.environ)
    if gpu is None:
        from raycompile.kernels import cpp_jobs

        names, places = ("compiler", "CPU flags"), cpp_jobs.usual_places()
    else:
        names, places = ("triton", "C compiler"), Places.here()
        env[environment.GPU_MODEL_VARIABLE] = target.model_of(gpu)
    return replace(Toolchain.describe("graph", (*_FACTS, *names), env, places), memory=_ACTOR_BYTES)
