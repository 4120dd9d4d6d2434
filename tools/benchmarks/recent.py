"""The recent methods on the GPT example, beside AdamW with all-reduce."""

import functools
import statistics

from harness import Summary, ddprt, in_turns, table

JOB = ("train", "examples/gpt.lua", "--set", "batch=4", "--set", "sample=0")
SEEDS = (0, 1, 2)
HIDDEN = "function(_, shape, role) return #shape > 1 and not role end"
METHODS = [
    "allreduce",
    *(f'quantized_allreduce{{format="{name}"}}' for name in ("int8", "mxfp8", "int4", "mxfp4")),
    *(
        f"ddprt.optim.groups{{ {{ {HIDDEN}, ddprt.optim.muon{{{lr}}} }}, ddprt.optim.adamw{{}} }}"
        for lr in ("", "lr=0.02")
    ),
    "dion",
    "dion{lr=0.02, adamw={lr=0.003}}",
    "demo",
    "diloco",
    "muloco",
    "desloc",
    "sparseloco",
    "dofile 'examples/methods/dgc.lua' {lr=0.1, warmup=200}",
    "examples/policies/gift.lua",
    "examples/policies/exponential_gossip.lua",
]


def with_range(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def method_losses(rounds: int) -> None:
    def row(method: str) -> list[str]:
        runs = [ddprt(*JOB, "--method", method, "--seed", str(seed)) for seed in SEEDS]
        if not all(runs):
            return [f"`{method}`", "diverges", ""]
        link_bytes = statistics.median(run["link_bytes"] for run in runs)
        return [f"`{method}`", with_range([run["test_loss"] for run in runs], ".3f"), f"{link_bytes / 1e6:,.1f}"]

    table("The GPT example from 3 seeds", ["Method", "Test loss", "MB on the link"], map(row, METHODS))


def method_times(rounds: int) -> None:
    def trained(method: str) -> Summary:
        """96 steps are three periods of the local methods."""
        return ddprt(*JOB, "--method", method, "--steps", "96")

    results = in_turns(rounds, *(functools.partial(trained, method) for method in METHODS))

    def row(method: str, result: Summary) -> list[str]:
        pairs = zip(result["rounds"], results[0]["rounds"])
        ratios = [own["mean_step_ms"] / first["mean_step_ms"] for own, first in pairs]
        return [f"`{method}`", f"{result['mean_step_ms']:.0f} ms", with_range(ratios, ".2f")]

    table("A mean step of the GPT example", ["Method", "Step", "Over all-reduce's"], map(row, METHODS, results))
