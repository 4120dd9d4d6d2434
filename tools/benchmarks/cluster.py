"""Runs on hosts that are network namespaces, and `--network` beside them."""

import json
import statistics
import tempfile
from typing import NamedTuple

from harness import DDPRT, Summary, run, table

STEPS = 5

JOB = "tools/benchmarks/network_job.lua"
NETWORKS = [(50, 20), (100, 50)]  # Mbit/s, and milliseconds one way
METHODS = {"allreduce": 25, "powersgd{rank=4, warmup=2}": 25, "topk": 25, "diloco{period=10}": 150}  # and their steps


class Cluster(NamedTuple):
    hosts: int
    slots: int


def bench(hook: str, *shapes: str) -> tuple[str, ...]:
    return (DDPRT, "bench", "--hook", hook, "--steps", str(STEPS), "--threads", "1", "--json", "--shapes", *shapes)


def across(on: Cluster, kbit: int, *command: str, delay_ms: int = 0) -> Summary:
    """What the command prints, and the bytes that the kernel saw a host send: the mean and the most."""
    layout = ("--hosts", str(on.hosts), "--slots", str(on.slots), *(("--rate", f"{kbit}kbit") if kbit else ()))
    done = run("tools/hosts-test", *layout, *(("--delay", str(delay_ms)) if delay_ms else ()), "--", *command)
    sent = [int(line.split()[-1]) for line in done.stderr.splitlines() if line.startswith("link_bytes")]
    return {**json.loads(done.stdout), "counted_bytes": statistics.mean(sent), "most_bytes": max(sent)}


def modelled(rounds: int) -> None:
    """Each row is one run, since the network and not the machine sets its time."""

    def row(mbit: int, ms: int, hosts: int, method: str) -> list[str]:
        network = f"{mbit}mbit,{ms}ms"
        train = (DDPRT, "train", JOB, "--method", method, "--steps", str(METHODS[method]), "--threads", "1", "--json")
        with tempfile.TemporaryDirectory() as out:
            run(*train, "-n", str(hosts), "--out", out)
            report = json.loads(run(DDPRT, "report", out, "--network", network, "--json").stdout)
        model = report["results"][0]["modelled_seconds"]
        real = across(Cluster(hosts, 1), 1000 * mbit, *train, delay_ms=ms)["seconds"]
        times = [f"{model:.2f} s", f"{real:.2f} s", f"{model / real - 1:+.1%}"]
        return [f"`{network}`", str(hosts), f"`{method}`", *times]

    rows = (row(*network, hosts, method) for network in NETWORKS for hosts in (2, 4) for method in METHODS)
    heads = ["Network", "Hosts", "Method", "Modelled", "Real", "Error"]
    table("`--network`, from a run on one host with no limit, beside a run over such a network", heads, rows)
