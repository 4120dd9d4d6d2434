"""Follows a script's training loop: where its steps begin and end, as its optimizers and its scaler show."""

import collections
import functools
import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _model, _optimizer_state
from ._broadcast import broadcast
from ._errors import Error
from ._gradients import Gradients
from ._job import Job

_BUFFERS = "the broadcast of the model's buffers"
_MOST_STEPS_ALONE = 100  # of one optimizer in a list. A GAN's critic takes up to this many

_attached: "weakref.WeakSet[Loop]" = weakref.WeakSet()

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _optimizers_of(given: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    if isinstance(given, str | os.PathLike):
        raise TypeError("the optimizer must be a torch.optim.Optimizer: for Lua's, use ddprt.torch.optimizer")
    listed: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
    if not listed or not all(isinstance(optimizer, Optimizer) for optimizer in listed):
        raise TypeError(f"the optimizer must be a torch.optim.Optimizer, or a list of them, not {given!r}")
    # Accelerate's and Lightning's wrappers have no hooks of their own.
    return [getattr(optimizer, "optimizer", optimizer) for optimizer in listed]


@functools.cache
def _watch_all_optimizers() -> None:
    def after_step(optimizer: Optimizer, *_: object) -> None:
        for loop in _attached:
            loop._expect_step_to_end(optimizer)

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))


class _ScalerStep(functools.partial[Any]):
    """Stands in for the scaler's `step`, which is its first argument. A copy of the scaler gets that back."""

    def __reduce__(self) -> Any:
        return self.args[0].__reduce__()


class Loop:
    """It gives every rank rank 0's `state`. The model's parameters keep it alive, and it keeps `owner`."""

    def __init__(
        self,
        job: Job,
        optimizer: Optimizer | Sequence[Optimizer],
        state: list[torch.Tensor],
        broadcast_buffers: bool,
        owner: object,
    ) -> None:
        self._job, self._owner = job, owner
        self.is_finished = self._has_warned_of_stop = False
        self._stepped: set[Optimizer] = set()
        self._steps_taken: collections.Counter[Optimizer] = collections.Counter()  # since ddprt's step began
        self._depth = 0
        self._hidden: list[tuple[nn.Parameter, torch.Tensor | None]] = []
        self._scaler_step: _ScalerStep | None = None
        self._optimized_count = -1
        with job.failing_together():
            self._optimizers = job.optimizers = job.lent_state.optimizers = _optimizers_of(optimizer)
            self._frozen = [(name, p) for name, p in job.model.named_parameters() if not p.requires_grad]
            self._expect_known_parameters()
            if self._replace_earlier() and not job.traits["has_policy"]:
                _optimizer_state.average(job.runtime, self._optimizers, False)
            self.buffers = _model.persistent_buffers(job.model) if broadcast_buffers else []
            broadcast(job.runtime, "the broadcast of the first weights", state)
            job.start(self._lr())
        self.gradients = Gradients(job, self._begin, self._on_backward)
        job.on_scaler = self._wrap_scaler
        self._wrap_scaler()
        before, after = torch.compiler.disable(self._before_step), torch.compiler.disable(self._after_step)
        self._handles = [optimizer.register_step_pre_hook(before) for optimizer in self._optimizers]
        self._handles += [optimizer.register_step_post_hook(after) for optimizer in self._optimizers]
        _attached.add(self)
        _watch_all_optimizers()

    def expect_attached(self) -> None:
        if self not in _attached:
            raise Error("the model has been attached again since: load into the newer sync")

    def go_on(self) -> None:
        """After a load."""
        if self.is_finished:
            self.gradients = Gradients(self._job, self._begin, self._on_backward)
            self._wrap_scaler()
        self.is_finished = self._has_warned_of_stop = False
        self.gradients.reduced = None
        self._stepped.clear()
        self._steps_taken.clear()

    def finish(self) -> dict[str, Any]:
        with self._job.failing_together():
            if self._job.is_step_open:
                self._end_step()
            summary = self._job.finish(self._broadcast_buffers)
        self.is_finished = True
        self._let_go()
        return summary

    def _let_go(self) -> None:
        self.gradients.remove()
        # If another model's sync has wrapped the scaler's step since, this one stays inside it, and only passes it on.
        if self._scaler_step and vars(self._job.scaler).get("step") is self._scaler_step:
            inner = vars(self._job.scaler).pop("step").args[0]
            if isinstance(inner, _ScalerStep):
                vars(self._job.scaler)["step"] = inner
            self._scaler_step = None

    def _replace_earlier(self) -> bool:
        """Two of these on one parameter would each reduce its gradient. Returns whether a policy had the optimizer."""
        had_policy = False
        own = {id(parameter) for parameter in self._job.parameters.values()}
        for other in list(_attached):
            if not any(id(parameter) in own for parameter in other._job.parameters.values()):
                continue
            if not (other.is_finished or other._job.runtime.has_failed()):
                raise ValueError("the model is attached already: call the earlier sync's finish() first")
            other._let_go()
            for handle in other._handles:
                handle.remove()
            _attached.discard(other)
            had_policy |= bool(other._job.traits["has_policy"] and set(other._optimizers) & set(self._optimizers))
        return had_policy

    def _lr(self) -> float:
        return float(self._optimizers[0].param_groups[0].get("lr") or 0)

    def _expect_known_parameters(self) -> None:
        """A parameter that is trained but not reduced would let the replicas drift apart."""
        for name, parameter in self._frozen:
            if parameter.grad is not None and parameter.requires_grad:
                raise Error(f"'{name}' was frozen at attach, and now has a gradient: call finish(), and attach again")
        groups = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        if sum(map(len, groups)) != self._optimized_count:
            self._optimized_count = sum(map(len, groups))
            known = {id(parameter) for _, parameter in itertools.chain(self._job.parameters.items(), self._frozen)}
            for parameter in itertools.chain(*groups):
                if id(parameter) not in known and parameter.requires_grad:
                    shape = list(parameter.shape)
                    raise ValueError(f"the optimizer has a parameter of shape {shape} that attach's model does not")

    def _begin(self) -> None:
        self._job.begin(self._lr())

    def _on_backward(self) -> None:
        job, reduced = self._job, self.gradients.reduced
        self._depth = 0
        if job.is_stopped and not self._has_warned_of_stop:
            self._has_warned_of_stop = True
            warnings.warn(
                "ddprt: the policy has stopped the run, but the loop goes on: see sync.is_stopped", stacklevel=1
            )
        # The script has thrown the last gradients away, or stepped only some of its optimizers. Ending that step now
        # must not change the weights under this backward.
        if job.is_step_open and reduced and (self._stepped or self._are_cleared()):
            if not reduced.needs_copy:
                self._end_step()
            elif not self._stepped:
                job.forget_losses()

    def _are_cleared(self) -> bool:
        """This backward has given one parameter a gradient so far."""
        return len(self._job.slots) > 1 and sum(slot.parameter.grad is not None for slot in self._job.slots) <= 1

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        if self.is_finished:
            raise Error("the run has finished, so this step's gradients were not reduced: attach again to go on")
        self._job.runtime.expect_sound()
        self._depth += 1  # a subclass's step may call its parent's
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if self._depth > 1:
            return None
        if closure is None:
            self._prepare_update()
            return None

        def run_closure() -> Any:
            self._show_hidden()
            loss = closure()
            self._prepare_update()
            return loss

        return (
            ((args[0], run_closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": run_closure})
        )

    def _prepare_update(self) -> None:
        job = self._job
        with job.failing_together():
            self._expect_known_parameters()
            if self.gradients.reduced is None:
                self.gradients.reduce_now()
            job.confirm_scaler()
            self.gradients.warn_if_edited()
            self._depth = 1
        # An optimizer leaves alone a parameter that has no gradient.
        assert self.gradients.reduced
        for bucket in self.gradients.reduced.skipped:
            for parameter in job.buckets.all[bucket].parameters:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def _show_hidden(self) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._show_hidden()
            self._note_stepped(optimizer)

    def _note_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self._optimizers):
            with self._job.failing_together():
                self._end_step()

    def _expect_step_to_end(self, optimizer: Optimizer) -> None:
        """Comes after any optimizer's step. If the model trained on while a step stayed open, no policy would run."""
        job = self._job
        if not job.is_step_open or self._depth > 0 or job.runtime.has_failed():
            return
        self._steps_taken[optimizer] += 1
        count, kind = self._steps_taken[optimizer], type(optimizer).__name__
        if optimizer in self._optimizers:
            if count > _MOST_STEPS_ALONE:
                job.runtime.fail(
                    f"{kind} has taken {count} steps while another of attach's optimizers has taken none, but ddprt's "
                    "step ends only when all have stepped: attach with those that are in use"
                )
            return
        strangers = [other for other in self._steps_taken.elements() if self._is_stranger(other)]
        if len(strangers) > 1 and not self._stepped:  # a wrapper steps the optimizer that it wraps
            job.runtime.fail(
                f"the model is trained by an optimizer ({kind}) that attach was not given, so ddprt's step never "
                "ends: give attach every optimizer that steps. For a new one, call finish(), and attach again"
            )
        if optimizer not in strangers:
            del self._steps_taken[optimizer]

    def _is_stranger(self, optimizer: Optimizer) -> bool:
        own = {id(parameter) for parameter in self._job.parameters.values()}
        trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return optimizer not in self._optimizers and any(id(parameter) in own for parameter in trained)

    def _end_step(self) -> None:
        self._stepped.clear()
        self._steps_taken.clear()
        self.gradients.reduced = None
        if self._job.update() and self.buffers:
            self._job.log({"buffer_bytes": self._broadcast_buffers()})

    def _broadcast_buffers(self) -> int:
        buffers = (module._buffers[name] for module, name in self.buffers)
        return broadcast(self._job.runtime, _BUFFERS, (buffer for buffer in buffers if buffer is not None))

    def _wrap_scaler(self) -> None:
        """A scaler that sees an overflow never calls the optimizer, but the policy must still count the step."""
        scaler = self._job.scaler
        if scaler and not self._scaler_step:
            vars(scaler)["step"] = self._scaler_step = _ScalerStep(self._step_scaler, scaler.step)

    def _step_scaler(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        own, scaler = getattr(optimizer, "optimizer", optimizer), self._job.scaler
        if own not in self._optimizers or self.is_finished or self not in _attached:
            return step(optimizer, *args, **kwargs)
        if self.gradients.reduced is None:
            with self._job.failing_together():
                self.gradients.reduce_now()
        reduced = self.gradients.reduced
        result = step(optimizer, *args, **kwargs)
        if self._job.is_step_open and own not in self._stepped:
            self._note_stepped(own)
        if scaler and scaler.is_enabled() and reduced and reduced.overflowed:
            # A policy may have kept the update, so that the scaler saw no inf. It must lower the scale all the same.
            for found in scaler._found_inf_per_device(optimizer).values():
                found.fill_(1)
        return result
