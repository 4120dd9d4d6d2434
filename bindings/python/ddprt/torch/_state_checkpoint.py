"""`save` and `load`: all that a job needs to go on, on any number of ranks, in one of ddprt's checkpoints."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from . import _model, _state, _state_values
from ._errors import Error
from ._job import Job
from ._options import Script
from ._state_values import Tensors


def _request_of(job: Job, folder: Script, optimizers: Sequence[Optimizer]) -> dict[str, object]:
    path = os.fspath(folder)
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError(f"the checkpoint's folder must be a path, not {folder!r}")
    path.encode()  # it travels as JSON, which must be Unicode
    names = {id(p): _model.plain_name(name) for name, p in job.model.named_parameters()}
    described = []
    for optimizer in optimizers:
        # An optimizer's state goes by its parameters' positions, so their order counts.
        groups = [[names.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]
        order = _state_values.digest(job.runtime, [torch.tensor(list(repr(groups).encode()), device="cpu")])
        described.append(f"{type(optimizer).__name__} with groups of {list(map(len, groups))} (order {order[:8]})")
    return _state.request_of(job, folder=path, optimizer=" and ".join(described) or "not given")


def _torchs(job: Job, optimizer: Optimizer) -> Any:
    """Of ddprt's own optimizer, only what torch keeps: the checkpoint has Lua's state anyway."""
    return super(type(optimizer), optimizer) if job.traits["has_optimizer"] else optimizer


def _model_state(job: Job) -> dict[str, Any]:
    return {_model.plain_name(name): value for name, value in job.model.state_dict().items()}


def save(job: Job, folder: Script, optimizers: Sequence[Optimizer], extras: dict[str, Any]) -> None:
    job.runtime.expect_sound()
    request: dict[str, object] = {}
    lent: Tensors = {}

    def gather() -> None:
        _state.expect_between_steps(job, "save()")
        given = ({"scaler": job.scaler} if job.scaler and job.scaler.is_enabled() else {}) | extras
        root = {
            "model": _model_state(job),
            "optimizers": [_torchs(job, optimizer).state_dict() for optimizer in optimizers],
            "extras": {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in given.items()},
            "digest": _state_values.digest(job.runtime, job.parameters.values()),
        }
        values, tensors = _state_values.split(root)
        lent.update(tensors)
        request.update(_request_of(job, folder, optimizers), values=values, tensors=_state_values.lend(lent))

    _state.check_together(job, gather)
    job.buckets.ask_with_weights("complete", None, False)
    news = job.runtime.ask("save", request)
    if "refused" in news:
        raise Error(f"cannot save {request['folder']}: {news['refused']}")
    _state.warn_of_lost(news)


def _find_scaler(job: Job) -> GradScaler:
    """Before the first backward, nothing shows which scaler is the model's."""
    found = [job.scaler] if job.scaler else [scaler for scaler in _model.live(GradScaler) if scaler.is_enabled()]
    if len(found) != 1:
        raise Error(
            f"the checkpoint has a GradScaler's state, and this process has {len(found)} scalers: pass the model's to "
            "load() as scaler=, or pass scaler=None to leave that state out"
        )
    return found[0]


def _expect_fit(job: Job, saved: Mapping[str, Any], targets: dict[str, Any]) -> None:
    own = _model_state(job)
    for name in sorted(own.keys() ^ saved["model"].keys()):
        raise Error(f"cannot load the checkpoint: only {'this' if name in own else 'the saved'} model has '{name}'")
    if "scaler" in saved["extras"] and "scaler" not in targets:
        targets["scaler"] = _find_scaler(job)
    for name, target in list(targets.items()):
        if target is None or (isinstance(target, GradScaler) and name not in saved["extras"]):
            del targets[name]  # a scaler that no backward has used yet is not saved
        elif not hasattr(target, "load_state_dict"):
            raise TypeError(f"load: {name} has no load_state_dict; load() returns the other values")
        elif name not in saved["extras"]:
            raise Error(f"the checkpoint has no {name}, but {sorted(saved['extras'])}")


def load(job: Job, folder: Script, optimizers: Sequence[Optimizer], targets: dict[str, Any]) -> dict[str, Any]:
    job.runtime.expect_sound()
    request: dict[str, object] = {}
    _state.check_together(job, lambda: request.update(_request_of(job, folder, optimizers)))
    found = _state.examine(job, request, str(request["folder"]))
    _state.check_together(job, lambda: _expect_fit(job, _state_values.join(found["values"], None), targets))
    saved: dict[str, Any] = {}

    def load_all(tensors: Tensors) -> None:
        saved.update(_state_values.join(found["values"], tensors))
        own = job.model.state_dict()  # it has the modules' versions too
        own.update({name: saved["model"][_model.plain_name(name)] for name in own})
        job.model.load_state_dict(own)
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            _torchs(job, optimizer).load_state_dict(state)
        for name, target in targets.items():
            target.load_state_dict(saved["extras"][name])

    _state.restore(job, request, load_all)
    if isinstance(targets.get("scaler"), GradScaler):
        job.take_scaler(targets["scaler"])
    if found["ranks"] == job.runtime.size:
        _state.expect_weights(job, saved["digest"], False)
    return {name: value for name, value in saved["extras"].items() if name not in targets}
