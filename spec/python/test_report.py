"""A PyTorch job's run in one report with a run of `ddprt train`."""

import csv
import math

import pytest
import torch.distributed as dist
from jobs import command, loss_of, mlp, rank, sgd, train

import ddprt.torch

JOB = """
local inputs = ddprt.generator("shared", 1):normal(ddprt.zeros { 64, 24 })
local set = ddprt.data.dataset(inputs, ddprt.zeros({ 64 }, { dtype = "i32" }))
return {
  model = ddprt.nn.linear(24, 5), data = { train = set, test = set },
  optimizer = ddprt.optim.sgd { lr = 0.1 }, steps = 10, batch_size = 8,
}
"""


@pytest.mark.ranks(2)
def test_a_pytorch_run_is_a_row_beside_one_of_the_command(size, tmp_path):
    model = mlp()
    optimizer = sgd(model)
    sync = ddprt.torch.attach(model, optimizer, hook="fp16", out=tmp_path / "torch")
    train(model, optimizer, 10)
    summary = sync.finish()
    test_loss = loss_of(model, 0).item()
    sync.log(test_loss=test_loss, test_perplexity=math.exp(test_loss))
    if rank() == 0:
        (tmp_path / "job.lua").write_text(JOB)
        own = command("train", tmp_path / "job.lua", "--threads", "1", "--hook", "bf16", "--out", tmp_path / "lua")
        found = command("report", tmp_path / "torch", tmp_path / "lua", "--out", tmp_path, "--network", "1mbit")
        first, second = found["results"]
        assert (first["name"], second["name"]) == ("fp16", "bf16")
        assert [first["test_loss"], second["test_loss"]] == pytest.approx([test_loss, own["test_loss"]])
        assert first["test_perplexity"] == pytest.approx(math.exp(test_loss)) and "test_perplexity" not in second
        assert first["link_bytes"] == summary["link_bytes"] == 10 * 2 * sum(p.numel() for p in model.parameters())
        assert first["modelled_seconds"] > 8 * first["link_bytes"] / 1e6
        with open(tmp_path / "report.csv", newline="") as file:
            assert [float(row["test_loss"]) for row in csv.DictReader(file)] == [
                first["test_loss"],
                second["test_loss"],
            ]
        plot = (tmp_path / "report-plots" / "test-loss-bytes.svg").read_text()
        assert ">fp16<" in plot and ">bf16<" in plot
    dist.barrier()
