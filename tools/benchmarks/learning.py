"""What each hook and policy does to the MLP's accuracy."""

import functools

from harness import MLP, ddprt, in_turns, table

# Each hook from a mild setting to one at which it fails, where there is one.
CONVERGENCE = """
allreduce fp16 bf16 powersgd{rank=2,warmup=10} fp16(powersgd{rank=2,warmup=10}) powersgd{rank=1}
powersgd{rank=1,error_feedback=false} batched_powersgd{rank=16,warmup=140} batched_powersgd{rank=4,warmup=140}
batched_powersgd{rank=1,warmup=140} topk{ratio=0.01} topk{ratio=0.001} topk{ratio=0.0001}
topk{ratio=0.00001} topk{ratio=0.000001} sign sign{error_feedback=false} quantize{bits=8} quantize{bits=4}
quantize{bits=2} quantize{bits=2,block=262144} error_feedback(quantize{bits=2})
"""
POLICIES = """
local_sgd{period=8} local_sgd{period=32,outer={lr=0.7,momentum=0.9}} freezing{period=8} adaptive_frequency{period=8}
masked_accumulation{period=8}
"""


def whole_runs(flag: str, names: list[str], time: str) -> None:
    def row(name: str) -> list[str]:
        result = ddprt("train", MLP, flag, name)
        if not result:
            return [f"`{name}`", "diverges", "", ""]
        saving = 4 * result["parameters"] * result["steps"] / result["payload_bytes"]
        return [f"`{name}`", f"{result['test_accuracy']:.1%}", f"{saving:,.1f}x", f"{result[time]:.1f} ms"]

    table("The MLP after 3 epochs, one run each", [f"`{flag}`", "Accuracy", "Fewer bytes", "Step"], map(row, names))


def convergence(rounds: int) -> None:
    whole_runs("--hook", CONVERGENCE.split(), "step_ms")


def policies(rounds: int) -> None:
    whole_runs("--policy", POLICIES.split(), "mean_step_ms")  # a median would hide the averagings
    names = ["local_sgd{period=8}", "freezing{period=8}"]
    runs = [functools.partial(ddprt, "train", MLP, "--policy", name, "--steps", "600") for name in names]
    results = in_turns(rounds, *runs)
    rows = (
        [f"`{name}`", f"{result['step_ms']:.2f} ms", f"{result['step_ms'] / results[0]['step_ms'] - 1:+.0%}"]
        for name, result in zip(names, results)
    )
    table("A local step, over the first 600", ["Policy", "Step", "Added"], rows)
