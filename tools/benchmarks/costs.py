"""What the runtime's own services cost."""

import functools
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Iterable

from harness import DDPRT, MLP, POWERSGD, ROOT, TWO_RANKS, UNTESTED, Summary, ddprt, in_turns, script, table

MEAN = 'return function(bucket) bucket:comm():allreduce(bucket:buffer(), "mean") end\n'


def overheads(rounds: int) -> None:
    def peak(*words: str) -> str:
        return f"{ddprt('train', MLP, *words)['peak_memory_bytes'] / 1e6:.0f} MB"

    def rows() -> Iterable[list[str]]:
        many = "tools/benchmarks/many_buckets.lua"
        (empty,) = in_turns(rounds, lambda: ddprt("bench", "--shapes", many, "--steps", "200"))
        yield ["calling a Lua hook that does nothing", f"{1e3 * empty['sync_ms'] / empty['buckets']:.1f} µs a bucket"]
        yield ["rank 0's peak memory, MLP with `allreduce`", peak("--steps", "500")]
        yield ["the same with `powersgd`", peak("--steps", "500", "--hook", POWERSGD)]
        for steps in (500, 5000):
            allocating = peak("--steps", str(steps), "--hook", "tools/benchmarks/allocating_hook.lua")
            yield [f"the same with a hook that allocates, over {steps:,} steps", allocating]

    table("Overheads", ["", "Measured"], rows())


def first_step() -> Summary:
    started = time.perf_counter()
    ddprt("train", UNTESTED, "--set", f"job={MLP}", "--steps", "1")
    return {"seconds": time.perf_counter() - started}


def reload(folder: Path) -> Summary:
    """The saved hook ends the job when it is first called, so its message marks the switch."""
    hook = folder / "hook.lua"
    hook.write_text(MEAN)
    command = [DDPRT, "train", MLP, "--hook", str(hook), "--watch", *TWO_RANKS]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        time.sleep(2)
        hook.write_text('return function() io.stderr:write "the new hook runs\\n" error "seen" end\n')
        saved = time.perf_counter()
        seen = [time.perf_counter() for line in job.stderr or () if "the new hook runs" in line]
    return {"seconds": seen[0] - saved}


def services(rounds: int) -> None:
    """A cost of a few percent is lost in the noise of the MLP's step. So it is taken on a tiny model of the same form,
    as the median difference between short runs that follow one another."""

    def tiny(*words: str) -> float:
        result = ddprt("train", "tools/benchmarks/tiny_mlp.lua", *words)
        return float(1e6 * result["seconds"] / result["steps"])

    with tempfile.TemporaryDirectory() as out:
        mlp_steps = functools.partial(ddprt, "train", MLP, "--steps", "200")
        start, switch, mlp = in_turns(rounds, first_step, functools.partial(reload, Path(out)), mlp_steps)
        logging = ("--out", out, "--overwrite", "--timeline", f"{out}/timeline.json")
        runs = [(tiny("--no-check"), tiny(), tiny(*logging)) for _ in range(5 * rounds)]

    def added(column: int) -> str:
        low, middle, high = statistics.quantiles([run[column] - run[column - 1] for run in runs])
        share = middle / 1e3 / mlp["step_ms"]
        return f"{middle:.0f} µs a step (quartiles {low:.0f} and {high:.0f}), {share:.1%} of the MLP's"

    rows = [
        ["from the command to its exit, for one step of the MLP", f"{start['seconds']:.2f} s"],
        ["from saving a watched hook to its first call", f"{switch['seconds']:.2f} s"],
        ["the check across ranks", added(1)],
        ["metrics, TensorBoard events and the timeline", added(2)],
    ]
    table("Services", ["", "Measured"], rows)


def checkpoints(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = script("tools/benchmarks/checkpoint.lua", "--set", f"folder={folder}", "--set", f"rounds={rounds}")
    size = report["size"]

    def row(name: str, of: Summary) -> list[str]:
        ratios = (f"{of[key]:.2f}x" for key in ("times_cp", "times_cp_sync"))
        return [name, f"{of['seconds']:.2f} s", *ratios, f"{of['extra_mb']:.0f} MB"]

    names = {"save": "`save`", "load": "`load`", "load_into": "`load` with `into`"}
    heads = ["", "Time", "Of `cp`", "Of `cp` and `sync`", "Extra memory"]
    table("A checkpoint of 1 GB", heads, (row(name, size[key]) for key, name in names.items()))
    rows = (
        [f"{of['tensors']:,}", f"{of['save_us_each']:.0f} µs", f"{of['load_us_each']:.0f} µs"]
        for of in report["counts"]
    )
    table("Small tensors", ["Tensors", "To save one", "To load one"], rows)
