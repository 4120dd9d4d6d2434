"""In a PyTorch job, hooks and methods give the results of `ddprt replay`, and PowerSGD gives those of PyTorch's."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import assert_same_on_all_ranks, flat, gathered, rank, weights
from safetensors.numpy import save_file
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ddprt.torch

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = Path(os.environ["DDPRT_BUILD"], "ddprt")
SHAPES = {"conv": (24, 5, 3, 3), "scale": (24,), "hidden": (40, 33), "head": (19, 40), "bias": (19,)}
BUCKET_MB = 0.003  # three buckets
STEPS = 20
LR = 0.25  # a product with it is exact, so torch's SGD and replay's round alike

# For the built-ins that need arguments, or that would do little in so few steps. The others get their defaults.
ARGUMENTS = {
    "error_feedback": "(quantize{bits=2, stochastic=true})",
    "per_parameter": '{ {"^h", powersgd{rank=2}}, {"conv", topk{ratio=0.1}} }',
    "quantized_allreduce": "{error_feedback=true}",
    "warmup": "(3, fp16(powersgd{rank=3}))",
    "local_sgd": "{period=3, warmup=2, outer={}}",
    "freezing": "{period=2, threshold=0.6}",
    "adaptive_frequency": "{period=2, threshold=0.6}",
    "masked_accumulation": "{period=2, threshold=0.6}",
    "phases": "{ {steps=3, hook=sign}, {steps=7, policy=local_sgd{period=2}}, {} }",
}
SMALL = {"period": 3, "first": 1, "second": 2, "tile": 8, "k": 6}
OPTIMIZERS = {
    "groups": '{ optimizer = groups { { "^h", sgd{lr=0.5, momentum=0.9} }, adamw }, clip_norm = 3 }',
    "muon": "groups { { function(_, shape) return #shape > 1 end, muon }, adamw }",
}


class Parameters(nn.Module):
    """Weights that start at zero, and get whatever gradients `backward` is given."""

    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self):
        return [parameter * 1 for parameter in self.parameters()]


def backward(model, gradients):
    model.zero_grad()
    torch.autograd.backward(model(), [torch.as_tensor(gradient) for gradient in gradients])


def drawn(step, of_rank):
    random = np.random.default_rng([step, of_rank])
    return [random.standard_normal(shape, np.float32) for shape in SHAPES.values()]


def scripts(kind):
    """Every built-in, as the product lists them, and every example."""
    listed = json.loads(subprocess.check_output([COMMAND, "list", "--json"]))[kind]
    found = {entry["name"]: entry["name"] + ARGUMENTS.get(entry["name"], "") for entry in listed}
    found |= {path.name: str(path) for path in sorted((EXAMPLES / kind).glob("*.lua"))}
    return [pytest.param(script, id=name) for name, script in found.items()]


def replay(folder, size, *options):
    (folder / "trace").mkdir()
    for each in range(size):
        steps = range(1, STEPS + 1)
        trace = {f"gradients/{s}/{name}": g for s in steps for name, g in zip(SHAPES, drawn(s, each), strict=True)}
        save_file(trace, folder / f"trace/rank{each}.safetensors", {"parameters": json.dumps(list(SHAPES))})
    words = ["replay", "trace", "--out", "out", "--lr", LR, "--bucket-mb", BUCKET_MB, "--threads", 1, "--json"]
    return json.loads(subprocess.check_output([COMMAND, *map(str, words), *options], cwd=folder, timeout=200))


def expect_replays_bits(model, optimizer, sync, folder, summary, same_steps=STEPS):
    replayed, sent = load_file(folder / f"out/rank{rank()}.safetensors"), 0
    for step in range(1, STEPS + 1):
        backward(model, drawn(step, rank()))
        gradients = flat(parameter.grad for parameter in model.parameters())
        optimizer.step()
        sent += sync.metrics["payload_bytes"]
        for kind, values in (("gradients", gradients), ("weights", weights(model))) if step <= same_steps else ():
            assert torch.equal(values, flat(replayed[f"{kind}/{step}/{name}"] for name in SHAPES)), (kind, step)
    assert weights(model).count_nonzero() > 100
    if rank() == 0 and same_steps == STEPS:
        assert sent == summary["payload_bytes"]
    sync.finish()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("hook", scripts("hooks"))
def test_a_hook_gives_replays_bits_under_attach_and_in_ddp(hook, size, on_ranks, tmp_path):
    summary = replay(tmp_path, size, "--hook", hook)

    def job():
        model = Parameters()
        optimizer = torch.optim.SGD(model.parameters(), LR)
        sync = ddprt.torch.attach(model, optimizer, hook, bucket_mb=BUCKET_MB, steps=STEPS)
        expect_replays_bits(model, optimizer, sync, tmp_path, summary)

        ddp = DistributedDataParallel(Parameters())
        optimizer = torch.optim.SGD(ddp.parameters(), LR)
        state, run = ddprt.torch.comm_hook(ddp.module, hook, optimizer=optimizer, bucket_mb=BUCKET_MB, steps=STEPS)
        ddp.register_comm_hook(state, run)
        expect_replays_bits(ddp, optimizer, state, tmp_path, summary)

    on_ranks(size, job)


def method_scripts():
    """Every built-in method and optimizer, with options under which twenty small steps do all that it can."""
    listed, found = json.loads(subprocess.check_output([COMMAND, "list", "--json"])), {}
    for entry in listed["methods"]:
        options = [f"{each['name']}={SMALL[each['name']]}" for each in entry["options"] if each["name"] in SMALL]
        found[entry["name"]] = f"{entry['name']}{{{', '.join(options)}}}"
    found |= {entry["name"]: OPTIMIZERS.get(entry["name"], entry["name"]) for entry in listed["optim"]}
    return [pytest.param(script, id=name) for name, script in found.items()]


@pytest.mark.parametrize("method", method_scripts())
def test_a_method_gives_replays_bits(method, on_ranks, tmp_path):
    summary = replay(tmp_path, 3, "--method", method)

    def job():
        model = Parameters()
        try:
            optimizer = sync = ddprt.torch.optimizer(model, method, lr=LR, bucket_mb=BUCKET_MB, steps=STEPS)
        except ddprt.torch.Error as error:
            assert "there is no Lua optimizer" in str(error)
            optimizer = torch.optim.SGD(model.parameters(), LR)
            sync = ddprt.torch.attach(model, optimizer, method=method, bucket_mb=BUCKET_MB, steps=STEPS)
        expect_replays_bits(model, optimizer, sync, tmp_path, summary)

    on_ranks(3, job)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("policy", scripts("policies"))
def test_a_policy_gives_replays_bits(policy, size, on_ranks, tmp_path):
    hook = "allreduce" if policy.endswith("_gossip.lua") else "powersgd{rank=2}"  # gossip calls no hook
    same_steps = 4 if policy.endswith("time_share.lua") else STEPS  # its later periods follow the clock
    if policy.endswith("gift.lua"):
        policy = f'dofile "{policy}" {{period=3, window=1}}'
    summary = replay(tmp_path, size, "--hook", hook, "--policy", policy)
    assert summary["payload_bytes"] > 0

    def job():
        model = Parameters()
        optimizer = torch.optim.SGD(model.parameters(), LR)
        sync = ddprt.torch.attach(model, optimizer, hook, policy, bucket_mb=BUCKET_MB, steps=STEPS)
        expect_replays_bits(model, optimizer, sync, tmp_path, summary, same_steps)
        assert_same_on_all_ranks(weights(model))

    on_ranks(size, job)


def of_low_rank(gradient, columns):
    """Its projection on subspaces that all ranks share."""
    if gradient.ndim == 1:
        return gradient
    matrix, random = gradient.reshape(len(gradient), -1), np.random.default_rng(0)
    left, right = (np.linalg.qr(random.standard_normal((side, columns)))[0] for side in matrix.shape)
    middle = left.T @ matrix @ right + 5 * np.eye(columns)  # well conditioned
    return (left @ middle @ right.T).astype(np.float32).reshape(gradient.shape)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("columns, has_feedback", [(1, True), (2, True), (4, True), (2, False)])
def test_powersgd_matches_pytorchs_hook(columns, has_feedback):
    """Their first Qs differ, but a first gradient of low rank leaves both the same subspace, and that suffices."""
    ours, theirs = Parameters(), DistributedDataParallel(Parameters())
    optimizer = torch.optim.SGD(ours.parameters(), LR)
    hook = f"powersgd{{rank={columns}, warmup=2, error_feedback={json.dumps(has_feedback)}}}"
    sync = ddprt.torch.attach(ours, optimizer, hook, bucket_mb=BUCKET_MB)
    state = PowerSGDState(None, columns, start_powerSGD_iter=2, use_error_feedback=has_feedback)
    theirs.register_comm_hook(state, powerSGD_hook)
    for step in range(1, 12):
        local = [of_low_rank(g, columns) if step == 3 else g for g in drawn(step, rank())]
        backward(ours, local)
        backward(theirs, local)
        mine, pytorchs = (flat(p.grad for p in model.parameters()) for model in (ours, theirs))
        optimizer.step()
        exact = gathered(flat(map(torch.as_tensor, local))).mean(0)
        assert (mine - pytorchs).norm() < 1e-4 * pytorchs.norm()  # f32's rounding, which warm starts carry on
        assert ((mine - exact).norm() > 0.5 * exact.norm()) == (step > 3)
    assert sync.metrics["compression_rate"] == pytest.approx(state.compression_stats()[0])
