"""Workers that are new processes, as a server's are: `raycompile run python with_spawn.py`."""

import torch


def work(rank):
    layer = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.SiLU()))
    with torch.no_grad():
        print(f"Worker {rank}:", layer(torch.randn(8, 64)).shape)


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
