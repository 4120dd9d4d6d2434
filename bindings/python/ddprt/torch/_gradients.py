"""Takes gradients from autograd into the buckets as backward makes them, and leaves the result in `.grad`."""

import functools
import warnings
import weakref
from collections.abc import Callable

import torch
from torch.utils.hooks import unserializable_hook

from ._autograd import Ending
from ._buckets import fits
from ._job import Job, Reduced, Slot

_LATE = (
    "'{}' got a further gradient after its bucket had left, as it can in a reentrant checkpoint that earlier steps did "
    "not have: use torch.utils.checkpoint with use_reentrant=False"
)


class Gradients:
    """`begin` is called at the first gradient of each backward that reduces, and `on_backward` before it in any."""

    def __init__(self, job: Job, begin: Callable[[], None], on_backward: Callable[[], None]) -> None:
        self._job, self._begin, self._on_backward = job, begin, on_backward
        self.is_accumulating = False
        self.reduced: Reduced | None = None  # None while `.grad` holds something that has not been reduced
        self._ending: Ending | None = None
        self._reduces, self._may_share = False, not (job.traits["has_policy"] or job.traits["has_optimizer"])
        self._has_warned_of_edit = False
        self._versions: list[tuple[torch.Tensor, int]] = []
        # A reentrant checkpoint can give a parameter several gradients in one backward. The first shows how many.
        self._arrived = [0] * len(job.slots)
        self._expected = [0] * len(job.slots)
        # torch.compile must not trace these, if `backward` is called in a compiled function.
        on_gradient = torch.compiler.disable(Gradients._on_gradient)
        self._end = torch.compiler.disable(self._on_end)
        self._handles = [
            slot.parameter.register_post_accumulate_grad_hook(functools.partial(on_gradient, weakref.ref(self), number))
            for number, slot in enumerate(job.slots)
        ]
        # The collector never frees a cycle through those hooks, so this other kind keeps the job alive for the model.
        keep = unserializable_hook(lambda _, kept=self: None)
        self._handles.append(job.slots[-1].parameter.register_hook(keep))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @staticmethod
    def _on_gradient(reference: "weakref.ref[Gradients]", number: int, _: torch.Tensor) -> None:
        if (self := reference()) is None:
            return
        try:
            self._take(number)
        except BaseException:
            with self._job.failing_together():  # entering it for every gradient would be slow
                raise

    def _take(self, number: int) -> None:
        job = self._job
        if not (self._ending and self._ending.is_pending()):
            job.runtime.expect_sound()
            self._ending, self._reduces = Ending(self._end), not self.is_accumulating
            self._on_backward()
            if self._reduces:
                self._open()
            self.reduced = None
            job.note_backward()
            job.read_scale()
        if not self._reduces:
            return
        slot = job.slots[number]
        if job.is_handed_over(slot):
            job.runtime.fail(_LATE.format(slot.name))
        job.runtime.follow_stream()  # each gradient may come on another
        self._arrived[number] += 1
        if self._arrived[number] >= self._expected[number] > 0:
            self._fill(slot)
            if self._arrived[number] == self._expected[number]:
                job.note_filled(slot)
            job.advance()
        elif self._may_share:
            self._fill(slot)  # so that the first step too frees each gradient at once

    def _open(self) -> None:
        self._begin()
        for bucket in self._job.buckets.all:
            bucket.leave_kept_gradients()
        self._arrived = [0] * len(self._arrived)

    def _can_share(self, slot: Slot, gradient: torch.Tensor) -> bool:
        """A `.grad` that is a view is part of a script's own buffer, and must stay there."""
        return self._may_share and fits(slot.parameter) and gradient._base is None and not gradient.requires_grad

    def _fill(self, slot: Slot) -> bool:
        """Returns whether the parameter has a gradient."""
        gradient, view = slot.parameter.grad, self._job.view(slot)
        if gradient is None or gradient.is_sparse:
            if gradient is not None:
                self._job.runtime.fail(f"'{slot.name}' has a sparse gradient, which ddprt does not support")
            return False
        if gradient.data_ptr() != view.data_ptr():
            if gradient.shape != view.shape or gradient.device != view.device:
                self._job.runtime.fail(f"'{slot.name}' has changed its shape or its device since attach")
            view.copy_(gradient.detach())
            if self._can_share(slot, gradient):
                gradient.data = view  # autograd's memory is free for the next gradient at once
        return True

    def _on_end(self) -> None:
        if self._reduces:
            with self._job.failing_together():
                self._reduce()
                self._expected = [max(*counts, 1) for counts in zip(self._expected, self._arrived, strict=True)]

    def reduce_now(self) -> None:
        """For gradients that no backward has reduced: accumulated or assigned ones, or none at all on this rank."""
        self._open()
        self._job.read_scale()
        self._reduce()

    def _reduce(self) -> None:
        job, unused = self._job, []
        job.runtime.follow_stream()
        for slot, arrived, expected in zip(job.slots, self._arrived, self._expected, strict=True):
            if not (arrived >= expected > 0 or self._fill(slot)):
                unused.append(slot)
        self.reduced = job.reduce(unused)
        self._may_share = not self.reduced.needs_copy
        for slot in job.slots:
            if slot.name not in self.reduced.unused:
                self._deliver(slot)
        if job.traits["refuses_clipping"] and not self._has_warned_of_edit:
            self._versions = [(p.grad, p.grad._version) for p in job.parameters.values() if p.grad is not None]

    def warn_if_edited(self) -> None:
        """Comes before the update. Only a method that must not be clipped minds a write to `.grad` since backward."""
        versions, self._versions = self._versions, []
        if any(gradient._version > version for gradient, version in versions):  # a scaler's writes do not count
            self._has_warned_of_edit = True
            result = "ddprt leaves that out" if self._job.traits["has_optimizer"] else "leave that out"
            message = f"ddprt: this method must not be clipped, but the script has changed .grad: {result}"
            warnings.warn(message, stacklevel=1)

    def _deliver(self, slot: Slot) -> None:
        parameter, view = slot.parameter, self._job.view(slot)
        if parameter.grad is None:
            if not parameter.requires_grad:
                return
            parameter.grad = torch.empty_like(parameter)
        gradient = parameter.grad
        if self._can_share(slot, gradient):
            if gradient.data_ptr() != view.data_ptr():
                gradient.data = view
        elif gradient.data_ptr() == view.data_ptr():
            gradient.data = view.clone()
        else:
            gradient.data.copy_(view)
