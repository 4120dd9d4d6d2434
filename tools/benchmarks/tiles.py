"""Sparsifiers that are written in Lua, and the operations that they are made of."""

from harness import in_turns, script, table


def sparsifiers(rounds: int) -> None:
    def row(name: str) -> list[str]:
        hook = f"examples/hooks/{name}" if name.endswith(".lua") else name
        (of,) = in_turns(rounds, lambda: script("tools/benchmarks/beside_topk.lua", hook))
        ratio = f"{of['ratio']:.2f}x ({of['low']:.2f} to {of['high']:.2f})"
        return [f"`{name}`", f"{of['first_ms']:.1f} ms", f"{of['second_ms']:.1f} ms", ratio]

    heads = ["Hook", "The built-in `topk`", "That hook", "Ratio, with quartiles"]
    names = ["scaled_sign.lua", "random_k.lua", "threshold.lua", "tiled_topk.lua", "sparseloco", "demo"]
    table("Hooks in Lua, on ResNet-18", heads, map(row, names))


def tile_operations(rounds: int) -> None:
    (times,) = in_turns(rounds, lambda: script("tools/benchmarks/tile_operations.lua"))
    rows = ([name, f"{times[name]:.1f} ms"] for name in sorted(times) if name != "rounds")
    table("Operations on a matrix of 1024 x 4608", ["Operation", "Time"], rows)
