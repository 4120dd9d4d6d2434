"""The engine's steps, as `attach`, `comm_hook` and `optimizer` all take them."""

import contextlib
import json
import math
import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from . import _autograd, _model, _optimizer_state
from ._buckets import Buckets
from ._connections import timeout_of
from ._errors import Error
from ._lent_state import LentState
from ._options import PARTS, Options
from ._runtime import Runtime

_MOST_SKIPS_IN_A_ROW = 50

_writing_to: "weakref.WeakValueDictionary[str, Job]" = weakref.WeakValueDictionary()

Metric = float | str | bool | None


@dataclass(slots=True)
class Slot:
    """A parameter's place in the buckets."""

    name: str
    parameter: nn.Parameter
    bucket: int
    position: int


@dataclass(slots=True)
class Reduced:
    """What came of a backward."""

    skipped: set[int]  # the buckets that hold inf, since their update is skipped
    unused: set[str]  # the parameters that no rank used
    overflowed: bool
    needs_copy: bool  # whether `.grad` must not be a view of the buckets


class Job:
    """Every rank makes one at the same point. Then, in each step: `begin`, `fill` and `advance`, `reduce`, `update`."""

    def __init__(self, model: nn.Module, options: Options, facts: Callable[[], list[str]]) -> None:
        self.model, self.options, self.device = model, options, _model.device_of(model)
        group = options.resolve_group()
        if not (options.timeout is None or (isinstance(options.timeout, timedelta) and options.timeout > timedelta())):
            raise ValueError(f"timeout must be a timedelta over 0, not {options.timeout!r}")
        timeout = options.timeout or (timeout_of(group, self.device) if group else dist.default_pg_timeout)
        self.runtime = Runtime(group, self.device, timeout)
        self.buckets = Buckets(self.runtime)
        self.lent_state = LentState(self.runtime, self.buckets)
        self.traits: dict[str, Any] = {}  # of the method: see ddprt.host.setup
        self.scaler: GradScaler | None = options.scaler or None
        self.optimizers: list[Optimizer] = []  # whose state a policy can average
        self.on_scaler: Callable[[], None] = lambda: None
        self.before_next_step: Callable[[], None] | None = None
        self.is_step_open = self.is_stopped = False
        self.openings = 0
        self._has_scaler_been_sought = self._is_scaler_confirmed = options.scaler is not None
        self._losses: list[torch.Tensor] = []
        self._logged_loss: float | None = None
        self._loss_scale, self._skips_in_a_row, self._has_warned_of_skip = 1.0, 0, False
        self._missing: list[int] = []
        self._handed_over, self._is_waiting, self._is_skipped = 0, False, False
        with self.failing_together():
            options.check()
            self.parameters = _model.trained_parameters(model)
            self._open(facts(), _model.roles(model))

    def _open(self, facts: list[str], roles: dict[nn.Parameter, str]) -> None:
        shapes = [
            {"name": name, "shape": list(p.shape)} | ({"role": roles[p]} if p in roles else {})
            for name, p in self.parameters.items()
        ]
        facts = facts + [f"{name}={getattr(self.options, name)}" for name in ("seed", "steps", "steps_per_epoch", "lr")]
        facts += [f"{name}={bool(getattr(self.options, name))}" for name in (*PARTS[1:], "out", "overwrite", "watch")]
        facts.append(f"args={sorted(self.options.args or ())}")
        if self.options.watch:  # rank 0 reads the files for all
            facts += [f"watch=True with {name}={getattr(self.options, name)}" for name in PARTS]
        own: dict[str, object] = {"comm": self.runtime.comm_address, "gather": self.buckets.gather_address}
        own["lend"] = self.lent_state.address
        own |= {"device": "cuda" if self.runtime.is_on_gpu else "cpu", "shares_nccl": self.runtime.uses_nccl}
        facts += [f"device={own['device']}", f"NCCL={self.runtime.uses_nccl}"]
        self._fixed = own | {"parameters": shapes, "facts": facts, "script": sys.argv[0], "id": secrets.token_hex(8)}
        self._open_lua()
        self.slots = [
            Slot(name, self.parameters[name], bucket, position)
            for bucket, names in enumerate(self.buckets.lay_out(self.parameters))
            for position, name in enumerate(names)
        ]

    def _open_lua(self) -> None:
        if self.options.out:
            # A job that the script has given up may not have been collected yet, and would keep its lock.
            out = os.path.realpath(self.options.out)
            earlier, _writing_to[out] = _writing_to.get(out, self), self
            if earlier is not self:
                earlier.runtime.try_call("close")
        fields = self.options.for_lua() | self._fixed | {"threads": torch.get_num_threads()}
        self.traits = self.runtime.ask("open", fields)
        self.traits["lr"] = float(self.traits["lr"])
        self.openings += 1

    def reopen(self) -> None:
        """Runs the scripts again in a new Lua state, and drops any step that is open. Every rank calls it."""
        self.runtime.call("retire")
        self.runtime.restart()
        self._open_lua()
        for bucket in self.buckets.all:
            bucket.place_again()
        self.lent_state.forget()
        self.is_step_open, self._losses, self._logged_loss, self._skips_in_a_row = False, [], None, 0
        self.before_next_step = None

    def finish(self, before_parting: Callable[[], object] = lambda: None) -> dict[str, Any]:
        """Ends the run, and returns its summary. Every rank calls it."""
        self.ask_policy("finish")
        before_parting()
        summary: dict[str, Any] = self.runtime.ask("sum_up")
        self.runtime.call("part")
        return summary

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An exception in here would leave the other ranks waiting, so it ends the job for them too."""
        try:
            yield
        except BaseException as error:
            self.runtime.abandon(str(error) or type(error).__name__)
            raise

    def ask_policy(self, verb: str, argument: object = None, *numbers: float) -> Any:
        """Calls a verb in which a policy may use the weights and the optimizer's state."""
        self.runtime.follow_stream()
        self.lent_state.read()
        news = self.buckets.ask_with_weights(verb, argument, *numbers)
        self.lent_state.write()
        return news

    def view(self, slot: Slot) -> torch.Tensor:
        return self.buckets.all[slot.bucket].gradients[slot.position]

    def start(self, lr: float) -> None:
        self.ask_policy("start", None, lr)

    def note_backward(self) -> None:
        """Called once in every backward, those that only accumulate too."""
        roots = _autograd.losses()
        if not self._has_scaler_been_sought:
            self.scaler, self._has_scaler_been_sought = _autograd.guess_scaler(roots), True
            self.on_scaler()
        self._losses += [root.detach() for root in roots if root.numel() == 1]

    def forget_losses(self) -> None:
        self._losses, self._logged_loss = [], None

    def take_scaler(self, scaler: GradScaler) -> None:
        """The script has named its scaler, so there is no need to guess."""
        if not self._has_scaler_been_sought:
            self.scaler, self._has_scaler_been_sought = scaler, True
            self.on_scaler()

    def confirm_scaler(self) -> None:
        """Called inside `optimizer.step`. Hooks' state would be in the wrong units after a wrong guess."""
        if self.options.scaler is False:
            return
        stepping = _autograd.stepping_scaler()
        if self._is_scaler_confirmed and stepping and stepping is not self.scaler:
            self.runtime.fail(
                "this step has another GradScaler than ddprt has been given or has seen so far, so hooks would get "
                "gradients under the wrong scale: make one scaler for the whole run, and pass it as scaler="
            )
        if not self._is_scaler_confirmed and stepping is not self.scaler:
            self.runtime.fail(
                "ddprt cannot tell which GradScaler, if any, scales this model's loss: pass it as scaler=, or pass "
                "scaler=False"
            )
        self._is_scaler_confirmed = True

    def begin(self, lr: float) -> None:
        """Begins a backward that reduces, and a step unless one is open."""
        self.runtime.follow_stream()
        if self.before_next_step:
            check, self.before_next_step = self.before_next_step, None
            check()
        for bucket in self.buckets.all:
            bucket.read_weights()
        self.lent_state.read()
        self.runtime.call("begin", b"", lr, not self.is_step_open, torch.get_num_threads())
        self.is_step_open, self._handed_over, self._is_waiting = True, 0, False
        self._missing = [len(bucket.parameters) for bucket in self.buckets.all]

    def read_scale(self) -> None:
        """Hooks see gradients without the loss scale, so that their state survives a change of it."""
        self._loss_scale = self.scaler.get_scale() if self.scaler else 1.0

    def is_handed_over(self, slot: Slot) -> bool:
        return slot.bucket < self._handed_over

    def note_filled(self, slot: Slot) -> None:
        self._missing[slot.bucket] -= 1

    def advance(self) -> None:
        """Hands over the buckets that are full, and lets the hooks go on. The last bucket is left for `reduce`."""
        first = self._handed_over
        while self._handed_over < len(self._missing) - 1 and self._missing[self._handed_over] == 0:
            self._handed_over += 1
        if self._handed_over > first or self._is_waiting:
            self._is_waiting = self.runtime.call("advance", b"", first, self._handed_over, self._loss_scale) is not None

    def _loss(self) -> float:
        if self._logged_loss is not None:
            return self._logged_loss
        total = sum(loss.item() for loss in self._losses) if self._losses else math.nan
        return total / self._loss_scale if self._loss_scale else math.nan

    def reduce(self, unused: list[Slot]) -> Reduced:
        """Ends a backward, once every gradient is in its bucket but those of `unused`."""
        for slot in unused:
            self.view(slot).zero_()
        names = [slot.name for slot in unused] or None
        news = self.runtime.ask("reduce", names, self._handed_over, self._loss_scale, self._loss())
        self.lent_state.write()
        self._average_optimizers_if_due(news)
        skipped = {index - 1 for index in news.get("skipped", ())}
        self._is_skipped = bool(skipped)
        return Reduced(skipped, set(news.get("unused", ())), "overflowed" in news, "needs_copy" in news)

    def optimize(self, lr: float, missing: list[str]) -> float:
        """Runs the Lua optimizer on the buckets, but for the parameters in `missing`. Returns the rate that it had."""
        return float(self.buckets.ask_with_weights("optimize", missing or None, lr)["lr"])

    def update(self) -> bool:
        """Ends the step. Returns whether it had a collective of all ranks."""
        news = self.ask_policy("update", None, self._loss())
        self.is_step_open, self._losses, self._logged_loss = False, [], None
        self._average_optimizers_if_due(news)
        self.is_stopped = "stopped" in news
        self._skips_in_a_row = self._skips_in_a_row + 1 if self._is_skipped else 0
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            self.runtime.fail(
                f"the run has diverged: the last {_MOST_SKIPS_IN_A_ROW} steps had gradients that are inf or NaN. Try a "
                "lower learning rate, a warm-up, or less compression"
            )
        if self._is_skipped and not (self.scaler or self._has_warned_of_skip):
            self._has_warned_of_skip = True
            message = f"ddprt: step {self.metrics()['step']} had gradients that are inf or NaN, and is undone"
            warnings.warn(message, stacklevel=1)
        return "communicated" in news

    def _average_optimizers_if_due(self, news: dict[str, Any]) -> None:
        if "is_optimizer_due" in news:
            _optimizer_state.average(self.runtime, self.optimizers, self.is_step_open)

    def metrics(self) -> dict[str, Any]:
        is_sound, record = self.runtime.try_call("metrics")
        return dict(json.loads(record)) if is_sound and record else {}

    def log(self, first: str | dict[str, Any] | None = None, second: object = None, /, **more: Any) -> None:
        values = ({first: second} if isinstance(first, str) else first or {}) | more
        plain: dict[str, Any] = {name: v.item() if hasattr(v, "item") else v for name, v in values.items()}
        for name, value in plain.items():
            if not isinstance(name, str):
                raise TypeError(f"log: a name must be a string, not {name!r}")
            if not isinstance(value, (int, float, str)):
                raise TypeError(f"log: '{name}' must be a number, a string or a boolean, not {value!r}")
        if "loss" in plain and self.is_step_open:
            self._logged_loss = float(plain.pop("loss"))
        exact = {name: v if isinstance(v, (bool, str)) else [repr(float(v))] for name, v in plain.items()}
        is_sound, problem = self.runtime.try_call("log", json.dumps(exact).encode(), self.is_step_open)
        if not is_sound:
            raise Error((problem or b"").decode(errors="backslashreplace"))
