"""Methods in a PyTorch job: `method=`, `ddprt.torch.optimizer`, and a policy's view of torch's optimizers."""

import copy
import io
import warnings

import pytest
import torch
from jobs import (
    SMALL_BUCKETS,
    assert_close,
    assert_same_on_all_ranks,
    gathered,
    loss_of,
    lua_file,
    mlp,
    rank,
    sgd,
    train,
    weights,
)
from torch.nn.parallel import DistributedDataParallel

import ddprt.torch

GROUPS = 'groups { { "bias", sgd{lr=0.04, momentum=0.9} }, adamw{lr=0.01} }'
STATEFUL = f"{{ hook = topk{{ratio=0.2}}, policy = local_sgd{{period=3}}, optimizer = {GROUPS} }}"


def torchs_groups(model):
    biases, others = [[p for name, p in model.named_parameters() if ("bias" in name) == wanted] for wanted in (1, 0)]
    return [torch.optim.SGD(biases, 0.04, momentum=0.9), torch.optim.AdamW(others, 0.01)]


@pytest.mark.ranks(2)
def test_the_optimizer_follows_torchs_through_schedulers_accumulation_clipping_and_overflows():
    def run(model, optimizers, no_sync):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]
        for step in range(1, 7):
            for optimizer in optimizers:
                optimizer.zero_grad(set_to_none=step % 2 == 0)
            with no_sync():
                scaler.scale(loss_of(model, 100 + step)).backward()
            scaler.scale(loss_of(model, step) * (torch.inf if (step, rank()) == (3, 1) else 1)).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                scaler.step(optimizer)
                scheduler.step()
            scaler.update()
        assert scaler.get_scale() == 512
        return weights(model)

    model = mlp(rank())
    optimizer = ddprt.torch.optimizer(model, optimizer=GROUPS, bucket_mb=SMALL_BUCKETS)
    assert isinstance(optimizer, torch.optim.Optimizer) and optimizer.param_groups[0]["lr"] == 0.01
    ours = run(model, [optimizer], optimizer.no_sync)
    assert optimizer.metrics["lr"] == pytest.approx(0.01 * 0.8**5)
    assert optimizer.finish()["skipped_steps"] == 1
    ddp = DistributedDataParallel(mlp())
    assert_close(ours, run(ddp, torchs_groups(ddp), ddp.no_sync), 2e-5)


@pytest.mark.ranks(0)
def test_the_optimizer_takes_closures_and_late_rates_and_leaves_unused_parameters_and_grad_alone(tmp_path):
    def run(model, optimizer):
        for step in range(1, 5):

            def closure(step=step):
                optimizer.zero_grad()
                loss = model[0](torch.ones(24)).sum() if step == 2 else loss_of(model, step)
                loss.backward()
                optimizer.param_groups[0]["lr"] = 0.01 * step
                return loss

            assert optimizer.step(closure).numel() == 1
        return weights(model)

    model, other = mlp(), mlp()
    ours = run(model, ddprt.torch.optimizer(model, "adamw{weight_decay=0.5}"))
    assert_close(ours, run(other, torch.optim.AdamW(other.parameters(), weight_decay=0.5)), 2e-5)

    model = mlp()
    optimizer = ddprt.torch.optimizer(model, optimizer="function(bucket) bucket:buffer():fill(7) end", lr=1)
    train(model, optimizer, 3)
    assert model[0].bias.grad.abs().max() < 1

    model = mlp()
    optimizer = ddprt.torch.optimizer(model, "sgd{lr=schedules.warmup(4, 0.5)}")
    train(model, optimizer, 3)
    assert optimizer.metrics["lr"] == optimizer.param_groups[0]["lr"] == 0.375


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_method_that_must_not_be_clipped_is_not(has_scaler):
    def run(clips):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=has_scaler)
        optimizer = ddprt.torch.optimizer(model, "demo", lr=0.125, scaler=scaler if has_scaler else False)
        before = weights(model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scaler.scale(loss_of(model, 1)).backward()
            scaler.unscale_(optimizer)
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
        assert any("must not be clipped" in str(warning.message) for warning in caught) == clips
        assert (weights(model) - before).abs().median() == pytest.approx(0.125, rel=0.05)
        return weights(model)

    assert torch.equal(run(True), run(False))


def test_signs_are_not_added_to_the_next_micro_batchs_gradient():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = ddprt.torch.optimizer(model, "demo", lr=0.125, scaler=scaler)
    for factor in (1, torch.inf, 1):  # the backward after a skipped step begins a new one
        optimizer.zero_grad()
        with optimizer.no_sync():
            scaler.scale(loss_of(model, 1)).backward()
        scaler.scale(loss_of(model, 2) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad()
    scaler.scale(loss_of(model, 1)).backward()
    with pytest.raises(ddprt.torch.Error, match=r"step 4 has a second backward.*no_sync\(\)"):
        scaler.scale(loss_of(model, 2)).backward()


@pytest.mark.parametrize("hook", ["demo", "fp16(demo)"])
def test_signs_of_a_bare_hook_are_not_added_to_either(hook):
    model = mlp()
    ddprt.torch.attach(model, sgd(model), hook=hook)
    loss_of(model, 1).backward()
    with pytest.raises(ddprt.torch.Error, match=r"step 1 has a second backward.*no_sync\(\)"):
        loss_of(model, 2).backward()


def test_torchs_muon_lends_its_momentum():
    model = torch.nn.Linear(4, 3, bias=False)
    optimizer = torch.optim.Muon(model.parameters())
    policy = "{ on_weights = function(bucket) bucket:optimizer_state().velocity:fill(7) end }"
    ddprt.torch.attach(model, optimizer, policy=policy)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["momentum_buffer"].unique().tolist() == [7]


@pytest.mark.ranks(2)
def test_an_optimizer_that_communicates_moves_what_any_rank_has_used_and_no_more():
    model = torch.nn.ModuleList([mlp(), mlp(1), mlp(2)])
    optimizer = ddprt.torch.optimizer(model, "dion", lr=0.01)
    before = [weights(part) for part in model]
    for step in range(1, 4):
        optimizer.zero_grad()
        (loss_of(model[0], step) + (loss_of(model[1], step) if rank() == 0 else 0)).backward()
        optimizer.step()
    assert_same_on_all_ranks(weights(model))
    assert [torch.equal(weights(part), old) for part, old in zip(model, before, strict=True)] == [False, False, True]


def resumable(seed):
    model = mlp(seed)
    optimizer = ddprt.torch.optimizer(model, STATEFUL, bucket_mb=SMALL_BUCKETS)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def train_scheduled(model, optimizer, scheduler, steps):
    for step in steps:
        train(model, optimizer, range(step, step + 1))
        scheduler.step()


def test_the_optimizer_resumes_bit_for_bit_and_goes_on_with_other_ranks(on_ranks, tmp_path):
    def save_and_resume():
        model, optimizer, scheduler = parts = resumable(0)
        train_scheduled(*parts, range(1, 5))
        file = io.BytesIO()
        torch.save([part.state_dict() for part in parts], file)
        optimizer.save(tmp_path / "saved", scheduler=scheduler)
        train_scheduled(*parts, range(5, 9))
        wanted = weights(model)

        parts = resumable(1)
        for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(state)
        train_scheduled(*parts, range(5, 9))
        assert torch.equal(weights(parts[0]), wanted)

        parts = resumable(2)
        parts[1].load(tmp_path / "saved", scheduler=parts[2])
        train_scheduled(*parts, range(5, 9))
        assert torch.equal(weights(parts[0]), wanted)

        other = ddprt.torch.optimizer(mlp(), STATEFUL, optimizer="adam", bucket_mb=SMALL_BUCKETS)
        with pytest.raises(ddprt.torch.Error, match=r"the optimizer was groups\(sgd, adamw\), and is adam"):
            other.load(tmp_path / "saved")

    def resize():
        model, optimizer, scheduler = parts = resumable(3)
        optimizer.load(tmp_path / "saved", scheduler=scheduler)
        train_scheduled(*parts, range(5, 7))
        assert (optimizer.metrics["step"], optimizer.metrics["lr"]) == (6, 0.0025)
        assert_same_on_all_ranks(weights(model))

    on_ranks(2, save_and_resume)
    on_ranks(3, resize)


AVERAGING = """return {
  on_gradients = function() end,
  on_weights = function(bucket)
    if bucket:step() % 2 == 0 then return end
    for _, name in ipairs { "mean", "velocity" } do
      local t = bucket:optimizer_state()[name]
      if t then bucket:comm():allreduce(t, "mean") end
    end
  end,
}"""


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*inf or NaN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_policy_changes_the_state_of_torchs_optimizers_even_before_their_first_update(dtype, tmp_path):
    def run(is_attached):
        model = mlp().to(dtype)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        optimizers = torchs_groups(model)
        if is_attached:
            ddprt.torch.attach(model, optimizers, policy=lua_file(tmp_path, AVERAGING), bucket_mb=SMALL_BUCKETS)
        for step in range(1, 6):
            model.zero_grad()
            is_bad = (step, rank()) == (1, 1)
            (loss_of(model, step) * (torch.inf if is_bad else 1)).backward()
            for optimizer, key in zip(optimizers, ("momentum_buffer", "exp_avg"), strict=True):
                if step == 3:
                    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                if is_attached or not is_bad:
                    optimizer.step()
                for parameter in optimizer.param_groups[0]["params"] if step % 2 and not is_attached else ():
                    state, zeros = optimizer.state[parameter], torch.zeros_like(parameter)
                    if is_bad:
                        state.update({key: zeros, "exp_avg_sq": zeros.clone(), "step": torch.tensor(0.0)})
                    state[key].copy_(gathered(state[key].float()).mean(0))
        return weights(model)

    assert torch.equal(run(True), run(False))


@pytest.mark.ranks(2)
def test_attach_and_comm_hook_run_the_parts_that_they_can():
    def attached(**parts):
        model = mlp()
        ddprt.torch.attach(model, optimizer := sgd(model), **parts)
        train(model, optimizer, 4)
        return weights(model)

    wanted = attached(hook="sign", policy="local_sgd{period=2}")
    assert torch.equal(attached(method="{ hook = sign, policy = local_sgd{period=2} }"), wanted)
    assert torch.equal(attached(method="{ hook = topk, policy = local_sgd{period=2} }", hook="sign"), wanted)
    ddp = DistributedDataParallel(mlp())
    ddp.register_comm_hook(*ddprt.torch.comm_hook(ddp.module, method="sign"))
    train(ddp, sgd(ddp), 4)
    assert torch.equal(weights(ddp), attached(hook="sign"))


@pytest.mark.ranks(0)
def test_what_cannot_run_is_refused():
    def refused(pattern, call, *arguments, **keywords):
        with pytest.raises((ddprt.torch.Error, TypeError, ValueError), match=pattern):
            call(*arguments, **keywords)

    model = mlp()
    refused("an optimizer of its own.*ddprt.torch.optimizer", ddprt.torch.attach, model, sgd(model), method="demo")
    refused("use ddprt.torch.optimizer", ddprt.torch.attach, model, "adamw")
    refused("a policy, which DDP cannot run", ddprt.torch.comm_hook, model, method="local_sgd")
    refused("no Lua optimizer", ddprt.torch.optimizer, model, "local_sgd")
    refused("no learning rate", ddprt.torch.optimizer, model, "sgd")
    refused("lr must be", ddprt.torch.optimizer, model, "sgd", lr=-1)
    policy = "{ on_start = function(run) run.buckets[1]:optimizer_state() end }"
    refused("not of RMSprop", ddprt.torch.attach, model, torch.optim.RMSprop(model.parameters()), policy=policy)
    optimizer = ddprt.torch.optimizer(model, "sgd{lr=schedules.warmup(4, 0.5)}")
    refused("use Lua's groups", optimizer.add_param_group, {"params": [torch.nn.Parameter(torch.ones(1))]})
    refused("cannot be pickled", copy.deepcopy, optimizer)
    refused("not what ddprt's state_dict", optimizer.load_state_dict, sgd(model).state_dict())
    torch.optim.lr_scheduler.StepLR(optimizer, 2)
    refused("has a schedule", train, model, optimizer, 1)
