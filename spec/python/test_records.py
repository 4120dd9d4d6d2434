"""`log`, `out` and `watch`."""

import gc
import json
import math
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from jobs import command, gathered, loss_of, lua_file, mlp, rank, sgd, train, weights
from torch.nn.parallel import DistributedDataParallel

import ddprt.torch
from ddprt.torch import Error

PARAMETERS = 3797


def attached(**options):
    model = mlp()
    return model, (optimizer := sgd(model)), ddprt.torch.attach(model, optimizer, **options)


def rows(out):
    if dist.is_initialized():
        dist.barrier()
    found = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if dist.is_initialized():
        dist.barrier()
    return found


def recorded_bytes(out):
    """Each step's payload, by collectives.jsonl."""
    steps = []
    for block in map(json.loads, (out / "collectives.jsonl").read_text().splitlines()):
        assert block["first_step"] == len(steps) + 1 and block["transport"] == "gloo"
        for index, count in block["order"]:
            events = block["patterns"][index - 1]
            steps += [sum(event.get("bytes", 0) for event in events if "purpose" not in event)] * count
    return steps


def column(out, name):
    return [row.get(name) for row in rows(out)]


@pytest.mark.ranks(2, 3)
def test_out_has_the_ranks_mean_loss_and_all_that_was_logged(size, tmp_path):
    model, optimizer, sync = attached(hook="fp16", out=tmp_path)
    means = []
    for step in range(1, 61):
        optimizer.zero_grad()
        (loss := loss_of(model, step)).backward()
        sync.log(during=step)
        optimizer.step()
        assert sync.metrics["loss"] == loss.item() and sync.metrics["skipped"] is False
        sync.log({"after": torch.tensor(step / 4), "name": "é"}, odd=math.inf if step % 2 else math.nan)
        assert sync.metrics["after"] == step / 4 and not math.isfinite(sync.metrics["odd"])
        if step == 7:
            sync.log(loss=(loss := torch.tensor(rank() + 1.0)), test_accuracy=0.25)
        means.append(gathered(loss.detach().reshape(1)).double().mean().item())
    with pytest.raises(Error, match="'step' is one of ddprt's own"):
        sync.log(step=1)
    assert len(rows(tmp_path)) > 0, "rows are written as the run goes"
    summary = sync.finish()
    sync.log(test_accuracy=0.5, test_loss=1.5)
    assert column(tmp_path, "step") == column(tmp_path, "during") == list(range(1, 61))
    assert column(tmp_path, "after") == [step / 4 for step in range(1, 61)]
    assert column(tmp_path, "loss") == pytest.approx(means, rel=1e-12)
    assert {row["step"]: row["test_accuracy"] for row in rows(tmp_path) if "test_accuracy" in row} == {7: 0.25, 60: 0.5}
    assert (summary["steps"], summary["ranks"], summary["payload_bytes"]) == (60, size, 60 * 2 * PARAMETERS)
    assert any(tmp_path.glob("events.out.tfevents.*"))
    if rank() == 0:
        (result,) = command("report", tmp_path)["results"]
        assert (result["hook"], result["test_accuracy"], result["payload_bytes"]) == ("fp16", 0.5, 120 * PARAMETERS)
        assert result["runs"][0]["state"] == "finished"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["state_dict", "save"])
def test_rows_go_on_after_a_resume_with_no_repeats_or_gaps(way, tmp_path):
    def run(steps):
        for step in steps:
            train(model, optimizer, range(step, step + 1))
            sync.log(own=step)

    options = {"hook": "topk{ratio=0.1}", "policy": "local_sgd{period=4}"}
    model, optimizer, sync = attached(out=tmp_path / "unbroken", **options)
    run(range(1, 13))
    expected = sync.finish()

    model, optimizer, sync = attached(out=tmp_path / "broken", **options)
    run(range(1, 8))
    if way == "save":
        sync.save(tmp_path / "broken" / "saved")
    torch.save([each.state_dict() for each in (model, optimizer, sync)], tmp_path / f"rank{rank()}.pt")
    run(range(8, 11))

    def resume():
        resumed = attached(out=tmp_path / "broken", **options)
        if way == "save":
            resumed[2].load(tmp_path / "broken" / "saved")
        else:
            for each, state in zip(resumed, torch.load(tmp_path / f"rank{rank()}.pt"), strict=True):
                each.load_state_dict(state)
        return resumed

    model, optimizer, sync = resume()
    run(range(8, 13))
    summary = sync.finish()
    resume()[2].finish()  # as a script does that only evaluates an earlier state
    for name in ("step", "own", "loss", "payload_bytes", "partial"):
        assert column(tmp_path / "broken", name) == column(tmp_path / "unbroken", name)
    assert all(summary[name] == expected[name] for name in ("steps", "loss", "payload_bytes", "link_bytes"))
    assert recorded_bytes(tmp_path / "broken") == column(tmp_path / "broken", "payload_bytes")


@pytest.mark.ranks(2)
def test_a_finished_run_is_replaced_only_on_request(tmp_path):
    model, optimizer, sync = attached(out=tmp_path / "other")
    train(model, optimizer, 1)
    others = sync.state_dict()
    model, optimizer, sync = attached(out=(out := tmp_path / "run"))
    train(model, optimizer, 3)
    sync.finish()
    (out / "model.safetensors").write_text("the script's own")
    for state in (None, others):
        model, optimizer, sync = attached(out=out)
        if state:
            sync.load_state_dict(state)
        with pytest.raises(Error, match="holds a finished run.*another out=, or overwrite=True"):
            train(model, optimizer, 1)
    assert column(out, "step") == [1, 2, 3]
    model, optimizer, sync = attached(out=out, overwrite=True)
    train(model, optimizer, 2)
    sync.finish()
    assert column(out, "step") == [1, 2] and (out / "model.safetensors").exists()


@pytest.mark.ranks(2)
def test_a_run_that_fails_or_is_dropped_leaves_every_finished_steps_row(tmp_path):
    hook = "function(b) assert(b:step() < 6 or b:comm().rank == 0); b:comm():allreduce(b:buffer(), 'mean') end"
    model, optimizer, sync = attached(hook=hook, out=tmp_path / "failed")
    with pytest.raises(Error, match="assertion failed"):
        train(model, optimizer, 9)
    assert column(tmp_path / "failed", "step") == [1, 2, 3, 4, 5]
    ddp = DistributedDataParallel(mlp())
    ddp.register_comm_hook(*ddprt.torch.comm_hook(ddp.module, "fp16", out=tmp_path / "dropped"))
    train(ddp, sgd(ddp), 4)
    del ddp
    gc.collect()
    gc.collect()
    assert column(tmp_path / "dropped", "step") == [1, 2, 3, 4] and rows(tmp_path / "dropped")[-1]["partial"]
    if rank() == 0:
        results = command("report", tmp_path / "failed", tmp_path / "dropped", "--out", tmp_path / "page.html")
        assert [result["runs"][0]["state"] for result in results["results"]] == ["interrupted"] * 2


def test_a_script_that_dies_leaves_its_rows(tmp_path):
    script = f"""import torch, ddprt.torch
model = torch.nn.Linear(2, 2)
ddprt.torch.attach(model, optimizer := torch.optim.SGD(model.parameters()), out={str(tmp_path)!r})
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
1 / 0"""
    assert b"ZeroDivisionError" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
    assert column(tmp_path, "step") == [1, 2, 3]


@pytest.mark.ranks(2)
def test_finish_refuses_a_hook_that_was_never_called(tmp_path):
    model, optimizer, sync = attached(hook="fp16", policy="{ on_gradients = function() end }", out=tmp_path)
    train(model, optimizer, 2)
    with pytest.raises(Error, match="hook= was never called in 2 steps"):
        sync.finish()
    assert column(tmp_path, "step") == [1, 2] and not (tmp_path / "summary.json").exists()


@pytest.mark.ranks(2, 3)
def test_watch_reloads_on_all_ranks_at_one_step_and_survives_a_broken_save(tmp_path):
    text = "return function(b) b:log('version', %d); b:comm():allreduce(b:buffer(), 'mean') end"
    with pytest.raises(Error, match="watch=True with hook=.*rank1"):
        attached(hook=lua_file(tmp_path, text % 1), watch=True)
    path = tmp_path / "rank0" / "hook.lua"
    model, optimizer, sync = attached(hook=path, watch=True)

    def train_until(name):
        for _ in range(200):
            train(model, optimizer, 1)
            assert len(set(gathered(torch.tensor([sync.metrics["version"]])).flatten().tolist())) == 1
            if name in sync.metrics:
                return sync.metrics["version"]
            time.sleep(0.05)

    for saved, news, version in (("return function(", "reload_failed", 1), (text % 2, "reloaded", 2)):
        if rank() == 0:
            path.write_text(saved)
        assert train_until(news) == version
    before = weights(model)
    sync.load_state_dict(sync.state_dict())
    train(model, optimizer, 1)
    assert sync.metrics["version"] == 2 and not torch.equal(weights(model), before)
    with pytest.raises(Error, match="watch=True has no file to watch: give a .lua file as hook= or policy="):
        attached(hook="fp16", watch=True)
