"""What ddprt needs to know of a model, and what it refuses."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import nn

_T = TypeVar("_T")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MOST_DIMS = 8


def unwrap(model: nn.Module) -> nn.Module:
    """Compiling a model must not change its parameters' names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def device_of(model: nn.Module) -> torch.device:
    trained = (p.device for p in model.parameters() if p.requires_grad)
    return next((device for device in trained if device.type == "cuda"), torch.device("cpu"))


def live(kind: type[_T]) -> Iterator[_T]:
    """The objects of a class, for the two that PyTorch gives a hook no way to reach: DDP and the loss scaler."""
    return (found for found in gc.get_objects() if issubclass(type(found), kind))


def _expect_supported_module(name: str, module: nn.Module) -> None:
    where = f"'{name}'" if name else "the model"
    fsdp = sys.modules.get("torch.distributed.fsdp")  # importing it takes a second
    if fsdp and isinstance(module, (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)):
        raise ValueError(f"{where} is sharded by FSDP, which ddprt does not support")
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        raise ValueError(f"{where} is a {type(module).__name__}: give ddprt the module inside it")
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse and module.weight.requires_grad:
        raise ValueError(f"{where} has sparse gradients, which ddprt does not support: make it with sparse=False")


def _expect_supported_parameter(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
        raise ValueError(
            f"'{name}' has no values yet: run a lazy module once, or load the weights, before ddprt starts"
        )
    if type(parameter).__name__ == "DTensor":
        raise ValueError(f"'{name}' is a DTensor, as under FSDP or tensor parallelism, which ddprt does not support")
    if parameter.layout != torch.strided:
        raise ValueError(f"'{name}' is sparse, which ddprt does not support")
    if not parameter.requires_grad:
        return
    if parameter.dtype not in _FLOATS:
        raise ValueError(f"'{name}' is {parameter.dtype}, but hooks work in float32: use that, bfloat16 or float16")
    if parameter.device.type not in ("cpu", "cuda"):
        raise ValueError(f"'{name}' is on {parameter.device}, but ddprt runs on cpu and cuda")
    if parameter.dim() > _MOST_DIMS:
        raise ValueError(f"'{name}' has {parameter.dim()} dimensions, but ddprt takes at most {_MOST_DIMS}")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name, in model order. A tied parameter comes once."""
    for name, module in model.named_modules():
        _expect_supported_module(name, module)
    for name, parameter in model.named_parameters():
        _expect_supported_parameter(name, parameter)
    trained = {plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        raise ValueError("the model has no parameter that requires a gradient")
    first_on = {p.device: name for name, p in reversed(trained.items())}
    if len(first_on) > 1:
        places = " and ".join(f"'{name}' is on {device}" for device, name in first_on.items())
        raise ValueError(f"a rank's parameters must be on one device, but {places}")
    return trained


def roles(model: nn.Module) -> dict[nn.Parameter, str]:
    """Embeddings, and the last linear layer's weight. With a table's shape that is a language model's head."""

    def weights_of(*kinds: type[nn.Module]) -> list[nn.Parameter | None]:
        return [module._parameters.get("weight") for module in model.modules() if isinstance(module, kinds)]

    found = {table: "embedding" for table in weights_of(nn.Embedding, nn.EmbeddingBag) if table is not None}
    for output in weights_of(nn.Linear)[-1:]:
        if output is not None:
            found[output] = "embedding" if any(output.shape == table.shape for table in found) else "output"
    return found


def persistent_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where to find them, since a module may replace one. The others are constants and caches."""
    named = ((module, name) for module in model.modules() for name in module._buffers)
    return [(module, name) for module, name in named if name not in module._non_persistent_buffers_set]


def describe(named: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    """For the ranks to compare."""
    return [f"'{plain_name(name)}', a {list(t.shape)} of {t.dtype}" for name, t in named]
