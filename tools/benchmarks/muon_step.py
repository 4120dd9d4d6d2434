"""A step of Muon beside PyTorch's, which multiplies in bf16."""

import json

from harness import DDPRT, Summary, compared, in_turns, pytorch, run, table

# The rest stand still, since PyTorch's Muon gets only the matrices too.
MUON = "ddprt.optim.groups { { function(_, shape) return #shape >= 2 end, ddprt.optim.muon }, function() end }"


def muon(rounds: int) -> None:
    def ours(threads: str) -> Summary:
        words = ("bench", "--optimizer", MUON, "--steps", "5", "--threads", threads, "--json")
        return json.loads(run(DDPRT, *words).stdout)

    def row(threads: str) -> list[str]:
        results = in_turns(rounds, lambda: ours(threads), lambda: pytorch("muon_time.py", "--threads", threads))
        return [threads, *compared(results[0], results[1], "optimizer_ms")]

    heads = ["Threads", "ddprt, in f32", "PyTorch, in bf16", "Faster by"]
    table("A step of Muon on ResNet-18's matrices, on one rank", heads, map(row, ("1", "2")))
