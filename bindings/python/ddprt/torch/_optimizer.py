"""`optimizer`: a method's hook, policy and Lua optimizer, as one torch optimizer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from typing_extensions import Unpack

from . import _model
from ._attach import Sync, open_job
from ._errors import Error
from ._job import Job
from ._options import Keywords, Options, Script


def optimizer(
    model: nn.Module,
    method: Script | None = None,
    *,
    optimizer: Script | None = None,
    hook: Script | None = None,
    policy: Script | None = None,
    lr: float | None = None,
    broadcast_buffers: bool = True,
    **keywords: Unpack[Keywords],
) -> "Optimizer":
    """Trains `model` data-parallel, in place of DDP and the optimizer. Every rank calls it."""
    options = Options(hook, policy, method, optimizer, lr, "optimizer", **keywords)
    return Optimizer(open_job(_model.unwrap(model), options, broadcast_buffers), broadcast_buffers)


class Optimizer(torch.optim.Optimizer, Sync):
    """What `optimizer` returns. It is its own `Sync`, and has one group of all the trained parameters."""

    __module__ = "ddprt.torch"

    def __init__(self, job: Job, broadcast_buffers: bool) -> None:
        torch.optim.Optimizer.__init__(self, job.parameters.values(), {"lr": job.traits["lr"]})
        Sync.__init__(self, job, self, broadcast_buffers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise Error("this optimizer has all the model's parameters: to give some other options, use Lua's groups{}")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Runs the Lua optimizer on `.grad`, and then the policy."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        job, group = self._job, self.param_groups[0]
        with job.failing_together():
            if job.traits["has_schedule"] and "initial_lr" in group:
                raise Error("the Lua optimizer has a schedule, and so has this one: pass lr= to leave out Lua's")
            lr = float(group["lr"])
            if not 0 <= lr < math.inf:
                raise ValueError(f"the learning rate must be a number of 0 or more, not {lr}")
            lr = job.optimize(lr, self._take_gradients())
        if job.traits["has_schedule"]:
            group["lr"] = lr
        return loss

    def _take_gradients(self) -> list[str]:
        """The script may have clipped or unscaled them. Returns the parameters that have none."""
        job, missing = self._job, []
        job.runtime.follow_stream()
        for slot in job.slots:
            gradient, view = slot.parameter.grad, job.view(slot)
            if gradient is None:
                missing.append(slot.name)
            elif gradient.data_ptr() != view.data_ptr() and not job.traits["refuses_clipping"]:
                view.copy_(gradient.detach())
        return missing

    def state_dict(self) -> dict[str, Any]:
        """Torch's, with this rank's state of the hook, the policy and the Lua optimizer under "ddprt"."""
        return torch.optim.Optimizer.state_dict(self) | {"ddprt": Sync.state_dict(self)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank calls it, with its own."""
        Sync.load_state_dict(self, state_dict.get("ddprt", {}))
        torch.optim.Optimizer.load_state_dict(self, {name: state_dict[name] for name in ("state", "param_groups")})

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise TypeError("ddprt's optimizer cannot be pickled or copied: save its state_dict()")
