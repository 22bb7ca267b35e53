"""For ``raycompile doctor``: builds sample jobs on every node that builds, bypassing the queue and store."""

import asyncio
import contextlib
import json

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raycompile.cluster.coordinator.fleet import building_nodes
from raycompile.cluster.coordinator.ray_types import NodeInfo
from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.jobs.questions import CheckNodes, NodeCheck
from raycompile.workers.process import Builder

_PLACEMENT_S = 60.0


def _build(job: Job, timeout_s: float) -> tuple[Outcome, bytes]:
    with contextlib.closing(Builder(job.toolchain)) as builder:
        return builder.build(job, timeout_s)


async def check(nodes: list[NodeInfo], runtime_env: str, question: CheckNodes) -> list[NodeCheck]:
    async def check_one(node: NodeInfo, job: Job) -> NodeCheck:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        task = ray.remote(_build).options(
            num_cpus=0, max_retries=0, scheduling_strategy=there, runtime_env=json.loads(runtime_env)
        )
        try:
            building = asyncio.wrap_future(task.remote(job, question.timeout_s).future())
            outcome, files = await asyncio.wait_for(building, question.timeout_s + _PLACEMENT_S)
        except (RayError, asyncio.TimeoutError) as error:
            detail = str(error) or "The node did not answer."
            outcome, files = Outcome(Verdict.LOST, node["NodeManagerHostname"], detail=detail), b""
        return NodeCheck(node["NodeManagerAddress"], job.key, outcome, files)

    return await asyncio.gather(
        *(check_one(node, job) for node in building_nodes(nodes) for job in question.jobs)
    )
