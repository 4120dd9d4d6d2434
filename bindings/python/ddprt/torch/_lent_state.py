"""Lends Lua the state of torch's optimizers, for `bucket:optimizer_state()`."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._buckets import Buckets, in_place_of, new_flat
from ._errors import Error
from ._runtime import Runtime

Lend = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int, ctypes.c_int)

_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")  # of ddprt.host.memory's STATE_NAMES

_Place = tuple[Optimizer, nn.Parameter, str, torch.Tensor]


def _keys_of(optimizer: Optimizer, group: dict[str, Any]) -> tuple[str, ...]:
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return _KEYS[: 3 if group["amsgrad"] else 2]
    if isinstance(optimizer, getattr(torch.optim, "Muon", ())):
        return _KEYS[3:]
    if isinstance(optimizer, torch.optim.SGD):
        return _KEYS[3:] if group["momentum"] else ()
    raise Error(
        f"optimizer_state knows the state of torch's Adam, AdamW, SGD and Muon, not of {type(optimizer).__name__}"
    )


def _start_state(optimizer: Optimizer, group: dict[str, Any], parameter: nn.Parameter) -> None:
    """As torch would in the parameter's first update. All ranks need the same tensors, whatever they have skipped."""
    state, keys = optimizer.state[parameter], _keys_of(optimizer, group)
    if state.get(keys[0]) is not None:
        return
    if group.get("dampening"):
        raise Error("optimizer_state: SGD with dampening has no momentum that stands for none, before its first update")
    with torch.inference_mode(False):
        state.update({key: torch.zeros_like(parameter, requires_grad=False) for key in keys})
        if "exp_avg" in keys:
            is_on_device = group["capturable"] or group["fused"]
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device if is_on_device else "cpu")


class LentState:
    """A bucket's tensors of one name lie end to end in float32. Those that fit there stay there, and cost no copy."""

    def __init__(self, runtime: Runtime, buckets: Buckets) -> None:
        self._runtime, self._buckets = runtime, buckets
        self.optimizers: list[Optimizer] = []
        self._places: list[_Place] = []
        self._lend = Lend(runtime.callback(self._gather))
        self.address = ctypes.cast(self._lend, ctypes.c_void_p).value

    def _gather(self, answer: Any, index: int, number: int) -> None:
        key, holders = _KEYS[number], []
        owners = {p: (each, group) for each in self.optimizers for group in each.param_groups for p in group["params"]}
        for parameter in self._buckets.all[index].parameters:
            if parameter in owners and key in _keys_of(*owners[parameter]):
                _start_state(*owners[parameter], parameter)
                holders.append(parameter)
        answer[0] = 0
        if holders:
            flat, views = new_flat(holders)
            places = [(owners[p][0], p, key, view) for p, view in zip(holders, views, strict=True)]
            self._read(places)
            self._places += places
            self._runtime.keep((key, index), flat)
            answer[0], answer[1] = flat.data_ptr(), sum(view.numel() for view in views)

    @staticmethod
    def _apart(places: list[_Place]) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
        for optimizer, parameter, key, view in places:
            state = optimizer.state[parameter]
            if state.get(key) is None:  # the script has loaded or cleared the state
                groups = (group for group in optimizer.param_groups if any(p is parameter for p in group["params"]))
                _start_state(optimizer, next(groups), parameter)
            if state[key].data_ptr() != view.data_ptr():
                yield state, key, view

    def _read(self, places: list[_Place]) -> None:
        for state, key, view in self._apart(places):
            state[key] = in_place_of(self._runtime, state[key], view)

    def read(self) -> None:
        """Comes before a policy runs."""
        self._read(self._places)

    def write(self) -> None:
        """Comes after that."""
        for state, key, view in self._apart(self._places):
            state[key].copy_(view)

    def forget(self) -> None:
        """For a new Lua state, which has asked for nothing yet."""
        self._places = []
