"""Collectives between hosts that are network namespaces: their bytes, their speed, and their messages."""

import functools
import tempfile

from cluster import STEPS, Cluster, across, bench
from harness import DDPRT, Summary, in_turns, peer_python, run, table

COUNT, REPEATS, KBIT = 11_250_000, 7, 1_000_000


def host_bytes(rounds: int) -> None:
    def rows(on: Cluster) -> list[list[str]]:
        start_up_bytes = across(on, 0, *bench("noop", "resnet18"))["counted_bytes"]
        found = []
        for hook, width in ("allreduce", 4), ("fp16", 2):
            result = across(on, 0, *bench(hook, "resnet18"))
            least = 2 * (1 - 1 / on.hosts) * width * result["parameters"]
            reported, counted = result["host_bytes"] / STEPS, (result["most_bytes"] - start_up_bytes) / STEPS
            figures = [f"{nbytes / 1e6:.2f}" for nbytes in (least, reported, counted)]
            found.append([f"{on.hosts} x {on.slots}", f"`{hook}`", *figures, f"{counted / least:.3f}x"])
        return found

    heads = [
        "Hosts x ranks",
        "Hook",
        "Least",
        "`host_bytes`",
        "The kernel's count, on the busiest host",
        "Over the least",
    ]
    layouts = Cluster(2, 3), Cluster(3, 2), Cluster(2, 4)
    table("MB out of a host in a step of ResNet-18", heads, (row for on in layouts for row in rows(on)))


def host_rate(rounds: int) -> None:
    sizes = str(COUNT), str(REPEATS)

    def ours(on: Cluster) -> Summary:
        return across(on, KBIT, DDPRT, "run", "--threads", "1", "tools/benchmarks/allreduce_time.lua", *sizes)

    def in_pytorch(on: Cluster, *which: str) -> Summary:
        with tempfile.TemporaryDirectory() as folder:
            script = "tools/peer/allreduce_time.py"
            return across(on, KBIT, peer_python(), "-B", script, f"{folder}/store", *sizes, *which)

    def row(on: Cluster) -> list[str]:
        contenders = [functools.partial(ours, on), functools.partial(in_pytorch, on, "ddprt")]
        times = [result["ms"] for result in in_turns(rounds, *contenders, functools.partial(in_pytorch, on))]
        return [f"{on.hosts} x {on.slots}", *(f"{ms:.0f} ms, {32 * COUNT / KBIT / ms:.1%}" for ms in times)]

    title = "An all-reduce of 45 MB at 1 Gbit/s: its time, and the share of the link's rate"
    table(
        title, ["Hosts x ranks", "ddprt", "ddprt.torch's `sync_ms`", "Gloo"], map(row, [Cluster(2, 1), Cluster(2, 2)])
    )


def messages(rounds: int) -> None:
    def row(name: str) -> list[str]:
        counts = (run("tools/benchmarks/count_messages", str(ranks), name, "50").stdout for ranks in (4, 16, 64))
        return [f"`{name}`", *(count.strip() for count in counts)]

    title = "The most messages that a rank sends for one small collective, with its check; `all` is seven of them"
    table(title, ["Collective", "4 ranks", "16", "64"], map(row, ["allreduce", "allreduce_4kb", "all"]))
