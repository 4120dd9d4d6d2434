"""`comm_hook`, which runs a Lua hook inside DDP.

DDP's buckets change after the first step of every process, so hooks get buckets of ddprt's own. Each of DDP's futures
is completed when its last bucket has come.
"""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from . import _model, _state, _state_checkpoint
from ._errors import Error
from ._job import Job, Metric, Slot
from ._options import Keywords, Options, Script

_Future = torch.futures.Future[torch.Tensor]

_PICKLED = ("args", "bucket_mb", "seed", "steps", "steps_per_epoch", "measure_error", "timeout")


def comm_hook(
    module: nn.Module,
    hook: Script | None = None,
    *,
    method: Script | None = None,
    optimizer: Optimizer | None = None,
    **keywords: Unpack[Keywords],
) -> tuple["HookState", Callable[["HookState", dist.GradBucket], _Future]]:
    """The arguments of `ddp.register_comm_hook`, for `ddp.module`. Every rank calls it."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    if isinstance(optimizer, str | os.PathLike):
        raise TypeError("DDP cannot run a Lua optimizer: use ddprt.torch.optimizer(model, optimizer=...)")
    return HookState(
        _model.unwrap(module), Options(hook, None, method, None, None, "comm_hook", **keywords), optimizer
    ), run_hook


def run_hook(state: "HookState", bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP checks these annotations, and the second argument's name."""
    return state._take(bucket)


def _ddp_of(parameter: torch.Tensor) -> nn.parallel.DistributedDataParallel | None:
    """None if `gc.freeze` has hidden it."""
    found = (ddp for ddp in _model.live(nn.parallel.DistributedDataParallel) if "reducer" in vars(ddp))
    return next((ddp for ddp in found if ddp._comm_hooks and any(p is parameter for p in ddp.parameters())), None)


def _views(bucket: dist.GradBucket) -> list[torch.Tensor]:
    """A gradient lies in DDP's buffer in its parameter's strides, which `gradients()` ignores."""
    views = []
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        is_dense = (
            parameter.is_contiguous() or torch.empty_like(parameter, device="meta").stride() == parameter.stride()
        )
        views.append(gradient.as_strided(parameter.shape, parameter.stride()) if is_dense else gradient)
    return views


class HookState:
    """This rank's state of a hook inside DDP."""

    __module__ = "ddprt.torch"

    def __init__(self, module: nn.Module, options: Options, optimizer: Optimizer | None) -> None:
        self._options, self._optimizer = options, optimizer
        self._job: Job | None = None
        self._unpickled: Mapping[str, Any] | None = None  # until the first backward
        self._open(module)

    def __getstate__(self) -> dict[str, Any]:
        """It leaves out what belongs to this process: the group, the optimizer, the scaler, `out` and `watch`."""
        options = {name: getattr(self._options, name) for name in _PICKLED}
        for name, script in (("hook", self._options.hook), ("method", self._options.method)):
            options[name] = script and os.fspath(script)
        options["scaler"] = False if self._options.scaler is False else None
        return {"options": options, "texts": self._options.read_texts(), "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._options, self._optimizer, self._job = Options(**pickled["options"]), None, None
        self._options.texts, self._unpickled = pickled["texts"], pickled["state"]
        message = "ddprt: a pickle holds no process group, so this HookState takes the default one"
        if dist.is_initialized() and dist.get_rank() != pickled["state"]["rank"]:
            message += (
                f". It is rank {pickled['state']['rank']}'s, with that rank's error feedback: to repeat an unbroken "
                "run, give each rank its own"
            )
        warnings.warn(message, stacklevel=2)

    def _open(self, module: nn.Module) -> Job:
        job = self._job = Job(module, self._options, lambda: ["comm_hook"])
        self._slots = {id(slot.parameter): slot for slot in job.slots}
        self._filled: list[tuple[Slot, torch.Tensor]] = []
        self._unused: list[Slot] = []
        self._futures: list[tuple[_Future, torch.Tensor]] = []
        self._is_checked = False
        with job.failing_together():
            job.runtime.call("leave_weights_unchecked")
            job.start(self._lr())
            if self._unpickled:
                _state.load_state_dict(job, self._unpickled, is_unpickled=True)
        self._unpickled = None
        return job

    def _optimizers(self) -> list[Optimizer]:
        return [
            optimizer
            for optimizer in ([self._optimizer] if self._optimizer else _model.live(Optimizer))
            if hasattr(optimizer, "_optimizer_step_pre_hooks")  # a framework's wrapper has none
            and any(id(p) in self._slots for group in optimizer.param_groups for p in group["params"])
        ]

    def _find_optimizer(self) -> None:
        """DDP knows no optimizer, but hooks may ask for its rate, and its step shows which scaler is the job's."""
        found = self._optimizers()
        self._optimizer = found[0] if len(found) == 1 else self._optimizer
        for optimizer in found:
            optimizer.register_step_pre_hook(lambda *_: self._opened().confirm_scaler())

    @property
    def metrics(self) -> dict[str, Any]:
        """This rank's record of the last step."""
        return self._job.metrics() if self._job else {}

    def log(
        self, name: str | dict[str, Any] | None = None, value: Metric | torch.Tensor = None, /, **more: Any
    ) -> None:
        """Adds to the last step's record."""
        self._opened().log(name, value, **more)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """It can be set on an unpickled state, before its first backward."""
        return self._options.resolve_group()

    @process_group.setter
    def process_group(self, group: dist.ProcessGroup | None) -> None:
        if self._job and group is not self.process_group:
            raise Error("this state has started, so its process group cannot change")
        self._options.group = group

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state of the hook. One rank may call it alone."""
        if self._unpickled:
            return copy.deepcopy(dict(self._unpickled))
        return _state.state_dict(self._opened(), is_in_ddp=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`. Every rank calls it, with its own."""
        _state.load_state_dict(self._opened(), state)

    def save(self, folder: Script, /, **extras: Any) -> None:
        """As `Sync.save`. If the model has several optimizers, they must be among the extras."""
        _state_checkpoint.save(self._opened(), folder, self._saved_optimizers(extras), extras)

    def load(self, folder: Script, /, **targets: Any) -> dict[str, Any]:
        """As `Sync.load`."""
        return _state_checkpoint.load(self._opened(), folder, self._saved_optimizers(targets), targets)

    def _saved_optimizers(self, extras: dict[str, Any]) -> list[Optimizer]:
        if any(isinstance(extra, Optimizer) for extra in extras.values()):
            return []
        found = self._optimizers()
        if len(found) != 1:
            raise Error(f"the model has {len(found)} optimizers: name each that it uses, as in optimizer=optimizer")
        return found

    def finish(self) -> dict[str, Any]:
        """Completes the files in `out`, and returns the run's summary. Every rank calls it."""
        job = self._opened()
        with job.failing_together():
            return job.finish()

    def _opened(self) -> Job:
        if not self._job:
            raise Error("this state was unpickled, and starts at its first backward")
        return self._job

    def _lr(self) -> float:
        return float(self._optimizer.param_groups[0].get("lr") or 0) if self._optimizer else float("nan")

    def _check_ddp(self, bucket: dist.GradBucket) -> None:
        ddp, group = _ddp_of(bucket.parameters()[0]), self._options.resolve_group()
        ranks = ddp and dist.get_process_group_ranks(ddp.process_group)
        if ddp and not (group and ranks == dist.get_process_group_ranks(group)):
            raise Error(
                f"DDP reduces over the ranks {ranks}, but comm_hook was given others: pass DDP's group as group="
            )
        self._is_checked = True

    def _open_unpickled(self, bucket: dist.GradBucket) -> Job:
        ddp = _ddp_of(bucket.parameters()[0])
        if not ddp:
            raise Error("an unpickled state cannot find its model after gc.freeze(): use load_state_dict")
        return self._open(_model.unwrap(ddp.module))

    def _take(self, bucket: dist.GradBucket) -> _Future:
        job = self._job or self._open_unpickled(bucket)
        with job.failing_together():
            if not self._is_checked:
                self._check_ddp(bucket)
                self._find_optimizer()
            if bucket.index() == 0:
                self._filled, self._unused, self._futures = [], [], []
                job.begin(self._lr())
                job.note_backward()
                job.read_scale()
            job.runtime.follow_stream()
            self._fill(job, bucket)
            future: _Future = torch.futures.Future(devices=[job.device] if job.device.type == "cuda" else None)
            self._futures.append((future, bucket.buffer()))
            if bucket.is_last():
                self._deliver(job)
            else:
                job.advance()
            return future

    def _fill(self, job: Job, bucket: dist.GradBucket) -> None:
        for parameter, gradient in zip(bucket.parameters(), _views(bucket), strict=True):
            slot = self._slots.get(id(parameter))
            if slot is None:
                raise Error(
                    f"DDP has a parameter of shape {list(parameter.shape)} that comm_hook's module does not train"
                )
            self._filled.append((slot, gradient))
            if parameter.grad is None:
                self._unused.append(slot)
            else:
                job.view(slot).copy_(gradient)
                job.note_filled(slot)

    def _deliver(self, job: Job) -> None:
        if len(self._filled) < len(job.slots):  # DDP ignores some
            known = {slot.name for slot, _ in self._filled}
            self._unused += [slot for slot in job.slots if slot.name not in known]
        job.reduce(self._unused)
        for slot, gradient in self._filled:
            gradient.copy_(job.view(slot))
        job.update()
        for future, buffer in self._futures:
            future.set_result(buffer)
        self._filled, self._futures = [], []
