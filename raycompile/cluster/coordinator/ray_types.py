"""Types for the values that Ray hands out. This module does not import Ray."""

from typing import Any, TypeAlias, TypedDict

ActorHandle: TypeAlias = Any
"""A handle to a Ray actor. Ray makes its methods at run time, so they cannot be type-checked."""

ObjectRef: TypeAlias = Any
"""Ray's reference to the result of a remote call."""


class NodeInfo(TypedDict):
    """The fields that we read from an item of ``ray.nodes()``."""

    NodeID: str
    NodeManagerHostname: str
    NodeManagerAddress: str
    Alive: bool
    Resources: dict[str, float]
