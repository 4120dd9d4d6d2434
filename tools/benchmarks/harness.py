"""What every part of tools/bench uses: running the contenders in turns, and printing tables."""

import functools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable, Iterable

ROOT = Path(__file__).resolve().parents[2]
DDPRT = str(Path(os.environ.get("DDPRT_BUILD", ROOT / "build")).resolve() / "ddprt")
MLP = "examples/mlp.lua"
POWERSGD = "powersgd{rank=2, warmup=10}"
UNTESTED = "tools/benchmarks/untested.lua"
TWO_RANKS = ("-n", "2", "--threads", "1", "--json")

Summary = dict[str, Any]


def run(*command: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode != 0 and "the run has diverged" not in done.stderr:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done


def over(link: str) -> tuple[str, ...]:
    """The rate is that of both ranks together."""
    return ("tools/slow-link", link) if link else ()


def ddprt(*words: str, link: str = "") -> Summary:
    """Empty if the run diverged."""
    return json.loads(run(*over(link), DDPRT, *words, *TWO_RANKS).stdout or "{}")


def script(path: str, *words: str) -> Summary:
    """What a Lua script prints on 2 ranks."""
    return json.loads(run(DDPRT, "run", path, *words, "-n", "2", "--threads", "1").stdout)


@functools.cache
def peer_python() -> str:
    return run("tools/peer/python").stdout.strip()


def pytorch(script: str, *words: str, link: str = "") -> Summary:
    return json.loads(run(*over(link), peer_python(), "-B", f"tools/peer/{script}", *words).stdout)


def in_turns(rounds: int, *contenders: Callable[[], Summary]) -> list[Summary]:
    """Each contender's summary, with the median over the rounds of every number in it, and under "rounds" all."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [
        {key: statistics.median(s[key] for s in summaries) for key, first in summaries[0].items() if is_number(first)}
        | {"rounds": summaries}
        for summaries in zip(*results)
    ]


def is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def table(title: str, heads: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def compared(ours: Summary, theirs: Summary, key: str) -> list[str]:
    """Two results of `in_turns`: their median times, and the median and range of the rounds' ratios."""
    ratios = [other[key] / own[key] for own, other in zip(ours["rounds"], theirs["rounds"])]
    ratio = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    return [f"{ours[key]:.1f} ms", f"{theirs[key]:.1f} ms", ratio]
