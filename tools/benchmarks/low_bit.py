"""The low-bit all-reduce: its time beside topk's, and its bytes beside quantize's."""

import json

from harness import DDPRT, in_turns, run, script, table

FORMATS = [f'quantized_allreduce{{format="{name}"}}' for name in ("int4", "int8", "mxfp8", "mxfp4")]


def link_bytes(hook: str) -> float:
    """What a rank sends in a step on 8 ranks."""
    steps = 2
    command = (DDPRT, "bench", "-n", "8", "--threads", "1", "--json", "--hook", hook, "--steps", str(steps))
    summary = json.loads(run(*command).stdout)
    return float(summary["link_bytes"] / summary["steps"])


def low_bit(rounds: int) -> None:
    def timed(hook: str) -> list[str]:
        (of,) = in_turns(rounds, lambda: script("tools/benchmarks/beside_topk.lua", hook))
        ratio = f"{of['ratio']:.2f}x ({of['low']:.2f} to {of['high']:.2f})"
        return [f"`{hook}`", f"{of['first_ms']:.1f} ms", f"{of['second_ms']:.1f} ms", ratio]

    heads = ["Hook", "`topk`", "The hook", "Ratio, with quartiles"]
    table(
        "The low-bit all-reduce, on ResNet-18",
        heads,
        map(timed, [*FORMATS, "quantized_allreduce{error_feedback=true}"]),
    )

    gathering = ["quantize", "quantize{bits=4}"]
    sent = {hook: link_bytes(hook) for hook in gathering + FORMATS}
    heads = ["Hook", "Bytes on a rank's link", *(f"Of `{hook}`" for hook in gathering)]
    rows = (
        [f"`{hook}`", f"{own:,.0f}", *(f"{own / sent[other]:.3f}" for other in gathering)] for hook, own in sent.items()
    )
    table("A step of ResNet-18 on 8 ranks", heads, rows)
