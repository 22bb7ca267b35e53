"""Operators as users define them. No graph actor imports this module."""

import torch


@torch.library.custom_op("users::transposed_double", mutates_args=())
def transposed_double(x: torch.Tensor, offset: int) -> torch.Tensor:
    """Its result has other strides than Inductor would assume."""
    return (x * 2 + offset).t().contiguous().t()


transposed_double.register_fake(lambda x, offset: x.new_empty(x.shape[::-1]).t())
transposed_double.register_autograd(lambda context, gradient: (transposed_double(gradient, 0), None))


@torch.library.custom_op("users::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@torch.library.custom_op("users::accumulate_and_count", mutates_args=["total"])
def accumulate_and_count(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    total += x
    return (total > 0).sum()


accumulate_and_count.register_fake(lambda total, x: total.new_empty((), dtype=torch.int64))


@torch.library.custom_op("users::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


@torch.library.custom_op("users::join_first", mutates_args=())
def join_first(first: list[torch.Tensor], second: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(first)


join_first.register_fake(lambda first, second: torch.cat(first))
