import contextlib

from torch import distributed


@contextlib.contextmanager
def as_rank(rank, ranks=2):
    """torch's process group for tests, which has the ranks and no peers."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    _clear_sharding_prop_cache()  # It holds the meshes of the rank before.
    distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        distributed.destroy_process_group()
