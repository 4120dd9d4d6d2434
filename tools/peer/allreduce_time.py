"""The median time of an all-reduce of f32 on the slowest rank, as JSON. tools/hosts-test starts it on every rank.

allreduce_time.py STORE COUNT REPEATS [ddprt]: STORE is a new file's path. With `ddprt`, it times ddprt.torch's hook.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Callable

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]


def with_gloo(count: int) -> Callable[[], float]:
    values = torch.zeros(count)

    def milliseconds() -> float:
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(values)
        return 1e3 * (time.perf_counter() - started)

    return milliseconds


def with_ddprt(count: int) -> Callable[[], float]:
    os.environ.setdefault("DDPRT_BUILD", str(ROOT / "build"))
    sys.path.insert(0, str(ROOT / "bindings/python"))
    import ddprt.torch

    model = torch.nn.Linear(count, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    sync = ddprt.torch.attach(model, optimizer, "allreduce")

    def milliseconds() -> float:
        optimizer.zero_grad()
        dist.barrier()
        model.weight.sum().backward()
        optimizer.step()
        return float(sync.metrics["sync_ms"])

    return milliseconds


if __name__ == "__main__":
    store, count, repeats, *which = sys.argv[1:]
    rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "eth0")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    measure = (with_ddprt if which else with_gloo)(int(count))
    times = torch.tensor([measure() for _ in range(1 + int(repeats))])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if rank == 0:
        print(json.dumps({"ms": statistics.median(times[1:].tolist())}))
    dist.barrier()
