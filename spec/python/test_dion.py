"""Dion in a PyTorch loop, where each rank keeps its own gradients."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddprt.torch


@pytest.mark.ranks(3)
def test_replicas_stay_equal_through_clipping_and_one_ranks_overflow():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = ddprt.torch.optimizer(model, method="dion", scaler=scaler)
    rank = dist.get_rank()
    torch.manual_seed(rank)

    def weights():
        return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])

    for step in range(5):
        before = weights()
        optimizer.zero_grad()
        size = torch.inf if (step, rank) == (2, 1) else 1 + rank
        scaler.scale(size * model(torch.randint(7, (8,))).square().sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before, weights()) == (step == 2)
        of_first = weights()
        dist.broadcast(of_first, 0)
        assert torch.equal(of_first, weights())
    assert scaler.get_scale() == 512
