"""Has ddprt.sync.optimizer_state average the state of torch's optimizers, for `run.average_replicas`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from . import _state_values
from ._broadcast import broadcast
from ._errors import Error
from ._runtime import Runtime

_Place = tuple[Any, Any]  # a dict or a list, and a key in it


def _leaves(node: object, path: str) -> Iterator[tuple[str, _Place]]:
    """A leaf's name has its path and its layout, so that a rank which lacks it can make it."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if isinstance(value, torch.Tensor):
            layout = [str(value.dtype).removeprefix("torch."), value.shape, value.is_cpu]
            yield json.dumps([f"{path}.{key}", *layout]), (node, key)
        elif type(value) in (int, float):
            yield json.dumps([f"{path}.{key}"]), (node, key)
        else:
            yield from _leaves(value, f"{path}.{key}")


def _add_zero(owners: list[tuple[Optimizer, torch.Tensor]], name: str) -> _Place:
    path, *layout = json.loads(name)
    position, key = path.split(".", 1)
    if "." in key or int(position) >= len(owners):
        raise Error(f"the ranks' optimizers cannot be averaged, since this one lacks the state {path}")
    optimizer, parameter = owners[int(position)]
    state = optimizer.state[parameter]
    state[key] = 0
    if layout:
        dtype, shape, is_on_host = layout
        with torch.inference_mode(False):
            state[key] = torch.zeros(
                shape, dtype=getattr(torch, dtype), device="cpu" if is_on_host else parameter.device
            )
    return state, key


def _is_number(node: Any, key: object) -> bool:
    return not isinstance(node[key], torch.Tensor) or (key == "step" and node[key].numel() == 1)


def average(runtime: Runtime, optimizers: Sequence[Optimizer], is_step_open: bool) -> None:
    """Every rank calls it. Tensors of whole numbers become rank 0's."""
    owners = [(each, p) for each in optimizers for group in each.param_groups for p in group["params"]]
    places = dict(leaf for i, (each, p) in enumerate(owners) for leaf in _leaves(each.state.get(p), str(i)))
    numbers, lent = {}, {}
    for name, (node, key) in places.items():
        if _is_number(node, key) or not node[key].is_floating_point():
            numbers[name] = repr(float(node[key])) if _is_number(node, key) else "0"
        else:
            lent[name] = _state_values.on_host(node[key])
    news = runtime.ask("average_optimizer", {"numbers": numbers, "tensors": _state_values.lend(lent)}, is_step_open)
    lent |= _state_values.take(runtime, news["added"])
    others = []
    for name, number in [*news["numbers"], *dict.fromkeys(lent).items()]:  # `step` comes first in torch too
        node, key = places.get(name) or _add_zero(owners, name)
        if number is None:
            node[key].detach().copy_(lent[name])
        elif not _is_number(node, key):
            others.append(node[key])
        elif isinstance(node[key], torch.Tensor):
            node[key].fill_(float(number))
        else:
            node[key] = type(node[key])(float(number)) if float(number).is_integer() else float(number)
    broadcast(runtime, "the broadcast of the optimizer's whole numbers", others)
