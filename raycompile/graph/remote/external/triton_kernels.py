"""The user's Triton kernels. A graph has only their numbers in a table of the process that traced it."""

import linecache
from typing import Any, NamedTuple

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code
from torch.fx import GraphModule

from raycompile.graph.remote import target
from raycompile.torch_api.traits import all_nodes


class UsersKernel(NamedTuple):
    name: str

    source: str
    """With its helpers and constants, as Inductor writes it into a graph's code."""

    jit_options: dict[str, object]

    autotune_options: dict[str, Any] | None
    """Dynamo has applied any heuristics and pruning already."""

    @classmethod
    def of(cls, kernel: Any) -> "UsersKernel":
        autotune = None
        if hasattr(kernel, "configs"):
            autotune = {it: getattr(kernel, it) for it in ("configs", "restore_value", "reset_to_zero")}
            autotune["key"], kernel = kernel.keys, kernel.fn
        jit = {it: getattr(kernel, it) for it in ("do_not_specialize", "do_not_specialize_on_alignment")}
        source = user_defined_triton_kernel_transitive_closure_source_code(kernel)
        return cls(kernel.__name__, source, jit, autotune)

    def rebuilt(self) -> Any:
        import triton

        file, names = f"<the Triton kernel {self.name}, {len(linecache.cache)}>", {"__name__": __name__}
        text = f"{TritonKernel.gen_common_triton_imports()}\n@triton.jit\n{self.source}"
        linecache.cache[file] = (
            len(text),
            None,
            text.splitlines(keepends=True),
            file,
        )  # Where Triton looks.
        exec(compile(text, file, "exec", dont_inherit=True), names)
        kernel = triton.jit(names[self.name].fn, **self.jit_options)  # type: ignore[attr-defined]
        if user_defined_triton_kernel_transitive_closure_source_code(kernel) != self.source:
            target.refuse(f"the helpers of {self.name}")
        return triton.autotune(**self.autotune_options)(kernel) if self.autotune_options else kernel


class KernelTable(NamedTuple):
    """One graph's part of torch's table."""

    kernels: dict[int, UsersKernel]
    constant_arguments: dict[int, dict[str, object]]

    @classmethod
    def of(cls, graph: GraphModule) -> "KernelTable":
        calls = [node.kwargs for node in all_nodes(graph) if "constant_args_idx" in node.kwargs]
        kernels, constants = ({it[name] for it in calls} for name in ("kernel_idx", "constant_args_idx"))
        return cls(
            {number: UsersKernel.of(kernel_side_table.get_kernel(number)) for number in kernels},
            {number: kernel_side_table.get_constant_args(number) for number in constants},
        )

    def stand_in(self) -> None:
        kernels = {number: it.rebuilt() for number, it in self.kernels.items()}
        kernel_side_table.kernel_to_id.update({it: number for number, it in kernels.items()})
        for table, entries in (
            (kernel_side_table.id_to_kernel, kernels),
            (kernel_side_table.constant_args, self.constant_arguments),
        ):
            # torch numbers a new entry by the table's length, so there must be no gaps.
            table.update(dict.fromkeys(range(max(entries, default=0))) | entries)
