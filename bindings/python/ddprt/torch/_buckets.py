"""The buckets' memory, which is torch's: gradients end to end in float32, and weights once a script asks for them."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ._runtime import Runtime

Gather = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int, ctypes.c_int)

# CUDA kernels that were compiled for a parameter take its alignment for granted.
_CUDA_ALIGNMENT = 16


def _use_count(flat: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(flat.untyped_storage()._cdata))


def _new_floats(count: int, device: torch.device) -> torch.Tensor:
    """On the CPU, hooks' passes are faster over huge pages, which torch's allocator does not ask for."""
    if device.type != "cpu":
        return torch.empty(count, dtype=torch.float32, device=device)
    memory = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32)


def fits(tensor: torch.Tensor) -> bool:
    """Whether a view of a bucket can stand in for it."""
    return tensor.dtype == torch.float32 and tensor.is_contiguous()


def new_flat(parameters: list[nn.Parameter]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Float32 for the parameters end to end, and a view of it for each."""
    counts = [parameter.numel() for parameter in parameters]
    with torch.inference_mode(False):
        flat = _new_floats(max(sum(counts), 1), parameters[0].device)
        parts = flat[: sum(counts)].split(counts)
        return flat, [part.view(p.shape).detach() for part, p in zip(parts, parameters, strict=True)]


def in_place_of(runtime: Runtime, tensor: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Copies a tensor to a view of a flat one. Returns that memory if it can take the tensor's place."""
    view.copy_(tensor)
    is_aligned = not runtime.is_on_gpu or view.data_ptr() % _CUDA_ALIGNMENT == 0
    is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes > 0
    if not (fits(tensor) and is_aligned and is_whole):
        return tensor
    runtime.let_go(tensor)
    return torch.from_dlpack(view)  # a storage of its own, or savers would take them for tied


class Bucket:
    def __init__(self, runtime: Runtime, index: int, parameters: list[nn.Parameter]) -> None:
        self._runtime, self._index, self.parameters = runtime, index, parameters
        self._weights: list[torch.Tensor] = []
        self._allocate_gradients()

    def _allocate_gradients(self) -> None:
        self._flat, self.gradients = new_flat(self.parameters)
        self._runtime.call("place", b"", self._index, self._flat.data_ptr())
        self._runtime.keep(("gradients", self._index), self._flat)
        self._own_uses = _use_count(self._flat)

    def place_again(self) -> None:
        """For a new Lua state, which has asked for no weights yet."""
        self._runtime.call("place", b"", self._index, self._flat.data_ptr())
        self._weights = []

    def leave_kept_gradients(self) -> None:
        """A script may keep a gradient after `zero_grad`, as it can under DDP. The bucket then takes new memory."""
        others = _use_count(self._flat) - self._own_uses
        if others == 0:
            return
        pairs = zip(self.parameters, self.gradients, strict=True)
        if others > sum(p.grad is not None and p.grad.data_ptr() == view.data_ptr() for p, view in pairs):
            self._allocate_gradients()

    def gather_weights(self) -> torch.Tensor:
        """They become the parameters' own memory where they can, and then cost no copy."""
        flat, views = new_flat(self.parameters)
        for parameter, view in zip(self.parameters, views, strict=True):
            own = parameter.data
            if (placed := in_place_of(self._runtime, own, view)) is not own:
                parameter.data = placed
        self._weights = views
        self._runtime.keep(("weights", self._index), flat)
        return flat

    def _apart(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        pairs = zip(self.parameters, self._weights, strict=False)
        return ((p.detach(), view) for p, view in pairs if p.data_ptr() != view.data_ptr())

    def read_weights(self) -> None:
        for parameter, view in self._apart():
            view.copy_(parameter)

    def write_weights(self) -> None:
        for parameter, view in self._apart():
            parameter.copy_(view)


class Buckets:
    """`gather_address` is for Lua, and `lay_out` comes once Lua has chosen the buckets."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.all: list[Bucket] = []
        self._gather = Gather(runtime.callback(self._gather_weights))
        self.gather_address = ctypes.cast(self._gather, ctypes.c_void_p).value

    def lay_out(self, parameters: dict[str, nn.Parameter]) -> list[list[str]]:
        layout: list[list[str]] = self._runtime.ask("layout")
        for index, names in enumerate(layout):
            self.all.append(Bucket(self._runtime, index, [parameters[name] for name in names]))
        return layout

    def _gather_weights(self, address: Any, index: int, position: int) -> None:
        if position < 0:
            address[0] = self.all[index].gather_weights().data_ptr()
            return
        lent = self.all[index].parameters[position].detach().float().contiguous()
        self._runtime.keep("compared weights", lent)
        address[0] = lent.data_ptr()

    def ask_with_weights(self, verb: str, argument: object = None, *numbers: float) -> Any:
        """Calls a verb in which scripts may read the weights, and change them."""
        self._runtime.follow_stream()
        for bucket in self.all:
            bucket.read_weights()
        news = self._runtime.ask(verb, argument, *numbers)
        self._runtime.keep("compared weights", None)
        for index in news.get("written", ()):
            self.all[index - 1].write_weights()
        return news
