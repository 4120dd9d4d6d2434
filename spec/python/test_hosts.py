"""ddprt's collectives over PyTorch's connections, for ranks that say they are on several hosts."""

import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import gathered, loss_of, mlp, rank, sgd
from torch import nn

import ddprt.torch
from ddprt.torch._connections import Connections

HERE = Path(__file__).parent
HOSTS = {3: "abc", 4: "aabb", 5: "ababa", 6: "aabbcc"}


def take_host():
    """Each rank is a process of its own, so nothing needs putting back."""
    names = HOSTS[dist.get_world_size()]
    socket.gethostname = lambda: names[rank()]
    return names


def record_sends():
    sends, start = [], Connections._start

    def recording(self, message):
        if message.is_sent:
            sends.append((message.peer, message.nbytes))
        return start(self, message)

    Connections._start = recording
    return sends


@pytest.mark.ranks(5)
def test_every_method_of_a_communicator_between_hosts():
    take_host()
    model = mlp()
    sync = ddprt.torch.attach(model, optimizer := sgd(model), HERE / "communicator.lua")
    loss_of(model, 1).backward()
    optimizer.step()
    assert sync.metrics["comparisons"] > 100
    sync.finish()


@pytest.mark.ranks(3, 4, 5, 6)
def test_a_host_sends_the_least_and_says_so():
    names, sends = take_host(), record_sends()
    hosts = len(set(names))
    for hook, width, error in ("allreduce", 4, 1e-6), ("fp16", 2, 2e-3):
        model = nn.Linear(2048, 1500, bias=False)  # more rounds than are under way at once
        sync = ddprt.torch.attach(model, optimizer := sgd(model), hook)
        noise = torch.randn(model.weight.shape, generator=torch.Generator().manual_seed(0))
        sends.clear()
        (model.weight * noise * (rank() + 1)).sum().backward()
        optimizer.step()
        crossed = gathered(torch.tensor(sum(nbytes for peer, nbytes in sends if names[peer] != names[rank()])))
        least = 2 * (hosts - 1) / hosts * width * noise.numel()
        assert sync.metrics["host_bytes"] == pytest.approx(least, abs=1)
        for host in set(names):
            assert least <= sum(sent for sent, name in zip(crossed, names) if name == host) < 1.001 * least
        torch.testing.assert_close(model.weight.grad, noise * (len(names) + 1) / 2, rtol=error, atol=error)
        assert len(gathered(model.weight.grad.view(torch.int32).sum()).unique()) == 1
        sync.finish()


@pytest.mark.ranks(8)
def test_a_small_all_reduce_is_relayed():
    sends, model = record_sends(), nn.Linear(3, 3, bias=False)
    sync = ddprt.torch.attach(model, optimizer := sgd(model), "allreduce")
    for _ in range(2):
        optimizer.zero_grad()
        sends.clear()
        (model.weight * rank()).sum().backward()
        optimizer.step()
    assert model.weight.grad.eq(3.5).all()
    assert {(rank() - peer) % 8 for peer, _ in sends} == {1, 2, 3, 4}
    sync.finish()
