"""`attach`, which takes the place of DDP, and what it returns."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from . import _model, _state, _state_checkpoint
from ._job import Job, Metric
from ._loop import Loop
from ._options import Keywords, Options, Script


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    hook: Script | None = None,
    policy: Script | None = None,
    *,
    method: Script | None = None,
    broadcast_buffers: bool = True,
    **keywords: Unpack[Keywords],
) -> "Sync":
    """Trains `model` data-parallel, in place of DDP. Every rank calls it, and then runs its loop unchanged."""
    options = Options(hook, policy, method, None, None, "attach", **keywords)
    return Sync(open_job(_model.unwrap(model), options, broadcast_buffers), optimizer, broadcast_buffers)


def _replicated(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return list(itertools.chain(model.named_parameters(), model.named_buffers()))


def open_job(model: nn.Module, options: Options, broadcast_buffers: bool) -> Job:
    facts = [options.caller, f"broadcast_buffers={broadcast_buffers}"]
    return Job(model, options, lambda: facts + _model.describe(_replicated(model)))


class Sync:
    """What `attach` returns. The model's parameters keep it alive."""

    __module__ = "ddprt.torch"

    def __init__(self, job: Job, optimizer: Optimizer | Sequence[Optimizer], broadcast_buffers: bool) -> None:
        self._job = job
        self._loop = Loop(job, optimizer, [tensor for _, tensor in _replicated(job.model)], broadcast_buffers, self)
        self._summary: dict[str, Any] = {}

    @property
    def metrics(self) -> dict[str, Any]:
        """This rank's record of the last step."""
        return self._job.metrics()

    @property
    def is_stopped(self) -> bool:
        """Whether a policy has stopped the run. It turns true after the same step on every rank."""
        return self._job.is_stopped

    def log(
        self, name: str | dict[str, Any] | None = None, value: Metric | torch.Tensor = None, /, **more: Any
    ) -> None:
        """Adds to the record of the step under way, or else of the last: `log("top1", a)`, or `log(top1=a)`."""
        self._job.log(name, value, **more)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in here only accumulates."""
        gradients = self._loop.gradients
        was_accumulating, gradients.is_accumulating = gradients.is_accumulating, True
        try:
            yield
        finally:
            gradients.is_accumulating = was_accumulating

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state of the hook and the policy. One rank may call it alone, between two steps."""
        return _state.state_dict(self._job, has_own_buffers=not self._loop.buffers)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`. Every rank calls it, with its own."""
        self._loop.expect_attached()
        _state.load_state_dict(self._job, state)
        self._loop.go_on()

    def save(self, folder: Script, /, **extras: Any) -> None:
        """Saves a checkpoint of the model, the optimizer, the scaler, the state and `extras`. Every rank calls it."""
        _state_checkpoint.save(self._job, folder, self._job.optimizers, extras)

    def load(self, folder: Script, /, **targets: Any) -> dict[str, Any]:
        """Goes on from `save`'s checkpoint, on any number of ranks. Returns the extras that have no target."""
        self._loop.expect_attached()
        extras = _state_checkpoint.load(self._job, folder, self._job.optimizers, targets)
        self._loop.go_on()
        return extras

    def finish(self) -> dict[str, Any]:
        """Ends the run on one model for all ranks, and returns its summary. Every rank calls it. It can be repeated."""
        if not self._loop.is_finished:
            self._summary = self._loop.finish()
        return self._summary
