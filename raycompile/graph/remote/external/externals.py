"""All that one ATen graph names outside itself."""

from typing import NamedTuple

from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from raycompile.graph.remote.external import groups, operators
from raycompile.graph.remote.external.triton_kernels import KernelTable


class Externals(NamedTuple):
    group_sizes: list[int]
    behaviours: list[operators.Behaviour]
    kernel_table: KernelTable

    @classmethod
    def of(cls, graph: GraphModule, group_names: list[str], fake_mode: FakeTensorMode) -> "Externals":
        """Raises LookupError if an actor cannot stand in for one of them."""
        operators.check(graph)
        sizes = groups.sizes(group_names)
        return cls(sizes, operators.behaviours(graph, fake_mode), KernelTable.of(graph))

    def stand_in(self) -> None:
        """On an actor, for good."""
        if self.group_sizes:
            groups.stand_in(self.group_sizes)
        for behaviour in self.behaviours:
            behaviour.stand_in()
        self.kernel_table.stand_in()
