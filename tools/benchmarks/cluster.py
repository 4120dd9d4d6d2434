"""The cost model, checked on hosts that are network namespaces, and then projected to many ranks."""

import functools
import json
import os
import statistics
from typing import Iterable

from cost_formulas import HOOKS, Bucket, Cluster, count_of, step
from harness import DDPRT, Summary, in_turns, run, table

UNIT_COSTS = ("run", "tools/benchmarks/unit_costs.lua", "--threads", "1", "--no-check")
# The model that is run: 8 ranks of ResNet-18 would keep a few cores busier than any link.
SMALL = ("tools/benchmarks/chain.lua", "--set", "layers=8", "--set", "width=512", "--set", "buckets=2")
SMALL_BUCKETS: list[Bucket] = [[(512, 512)] * 4] * 2
STEPS, LINK_SECONDS = 5, 0.7
CHECKED = [(Cluster(4, 1), list(HOOKS)), (Cluster(8, 1), list(HOOKS)), (Cluster(4, 2), ["allreduce", "topk"])]

PROJECTED = [Cluster(8, 1), Cluster(64, 1), Cluster(1024, 1), Cluster(128, 8)]
BITS_A_SECOND, LATENCY = 10e9, 25e-6


def bench(hook: str, *shapes: str) -> tuple[str, ...]:
    return (DDPRT, "bench", "--hook", hook, "--steps", str(STEPS), "--threads", "1", "--json", "--shapes", *shapes)


def across(on: Cluster, kbit: int, *command: str) -> Summary:
    """What the command prints, and the bytes that the kernel saw a host send: the mean and the most."""
    layout = ("--hosts", str(on.hosts), "--slots", str(on.slots), *(("--rate", f"{kbit}kbit") if kbit else ()))
    done = run("tools/hosts-test", *layout, "--", *command)
    sent = [int(line.split()[-1]) for line in done.stderr.splitlines() if line.startswith("link_bytes")]
    return {**json.loads(done.stdout), "counted_bytes": statistics.mean(sent), "most_bytes": max(sent)}


def printed(*command: str) -> Summary:
    return dict(json.loads(run(*command).stdout))


def compute_seconds(hook: str, on: Cluster, buckets: list[Bucket], alone: Summary, unit: Summary) -> float:
    """What the hook takes on one rank, and the sums, conversions and decoding that other ranks bring."""
    a_value = unit["narrow"] if hook in ("fp16", "bf16") else unit.get(hook, 0) * (on.ranks - 1)
    summed = step(hook, on, buckets).summed
    return float(alone["sync_ms"] / 1e3 + summed * unit["sum"] + sum(map(count_of, buckets)) * a_value)


def beside(predicted: float, measured: float) -> list[str]:
    return [f"{predicted:,.0f}", f"{measured:,.0f}", f"{predicted / measured - 1:+.1%}"]


def checked_rows(unit: Summary) -> Iterable[list[str]]:
    alone = {hook: printed(*bench(hook, *SMALL)) for hook in HOOKS}
    for on, hooks in CHECKED:
        start_up_bytes = across(on, 0, *bench("noop", *SMALL))["counted_bytes"]
        for hook in hooks:
            cost = step(hook, on, SMALL_BUCKETS)
            kbit = int(float(f"{cost.link_seconds(1e3) / LINK_SECONDS:.2g}"))
            work = compute_seconds(hook, on, SMALL_BUCKETS, alone[hook], unit) + cost.messages * unit["message"]
            seconds = cost.link_seconds(1e3 * kbit) + work * max(1, on.ranks / len(os.sched_getaffinity(0)))
            measured = across(on, kbit, *bench(hook, *SMALL))
            sent = beside(cost.host_bytes / 1e3, (measured["counted_bytes"] - start_up_bytes) / STEPS / 1e3)
            names = [f"`{hook}`", f"{on.hosts} x {on.slots}", f"{kbit / 1e3:g}"]
            yield names + sent + beside(1e3 * seconds, measured["sync_ms"])


def projected_row(hook: str, buckets: list[Bucket], alone: Summary, unit: Summary) -> list[str]:
    def cell(on: Cluster) -> str:
        cost = step(hook, on, buckets)
        terms = {
            "link": cost.link_seconds(BITS_A_SECOND),
            "latency": cost.hops * LATENCY,
            "messages": cost.messages * unit["message"],
            "compute": compute_seconds(hook, on, buckets, alone, unit),
        }
        largest = max(terms, key=terms.__getitem__)
        return f"{1e3 * sum(terms.values()):,.0f} ms ({largest}), {cost.host_bytes / 1e6:,.1f} MB"

    return [f"`{hook}`", f"{alone['sync_ms']:.1f} ms", *map(cell, PROJECTED)]


def cost_model(rounds: int) -> None:
    facts = printed(DDPRT, *UNIT_COSTS)
    unit = facts["seconds"] | across(Cluster(2, 1), 0, DDPRT, *UNIT_COSTS)
    heads = ["Hook", "Hosts x ranks", "Mbit/s", "kB, model", "measured", "error", "ms, model", "measured", "error"]
    table("The model beside runs: what a host sends in a step, and `sync_ms`", heads, checked_rows(unit))

    alone = in_turns(rounds, *(functools.partial(printed, *bench(hook, "resnet18")) for hook in HOOKS))
    title = (
        f"A projection, not a measurement: ResNet-18's gradients at {BITS_A_SECOND / 1e9:g} Gbit/s, "
        f"{1e6 * LATENCY:g} µs of latency and {1e6 * unit['message']:.1f} µs a message"
    )
    heads = ["Hook", "1 rank, measured", *(f"{on.hosts:,} x {on.slots}" for on in PROJECTED)]
    table(title, heads, (projected_row(hook, facts["resnet18"], of, unit) for hook, of in zip(HOOKS, alone)))
