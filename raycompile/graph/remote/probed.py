"""What Inductor finds out about the asker's machine, so that a graph actor need not ask its own."""

from dataclasses import dataclass

from torch._inductor import cpu_vec_isa
from torch._inductor.codecache import CacheBase
from torch.utils import _triton

from raycompile.graph.remote import target


@dataclass(frozen=True)
class Probed:
    """The results of hashing Triton, and of building probes for the CPU."""

    system: object
    triton_hash: str | None

    isas: list[cpu_vec_isa.VecISA] | None
    """None for a GPU's graph, which is not worth probing the CPU for."""

    @classmethod
    def here(cls, is_for_gpu: bool) -> "Probed":
        if is_for_gpu:
            return cls(CacheBase.get_system(), _triton.triton_hash_with_backend(), None)
        return cls(CacheBase.get_system(), None, cpu_vec_isa.valid_vec_isa_list())

    def adopt(self) -> None:
        """Inductor gets these answers in this process, for good."""
        isas = self.isas
        CacheBase.get_system = lambda: self.system
        vars(_triton).update(triton_hash_with_backend=lambda: self.triton_hash)
        vars(cpu_vec_isa).update(
            valid_vec_isa_list=lambda: target.refuse("the CPU's probes") if isas is None else isas
        )
        for isa in isas or ():
            type(isa).__bool__ = lambda _: True  # Each has passed its probes.
