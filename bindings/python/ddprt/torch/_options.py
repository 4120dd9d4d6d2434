"""The arguments that `attach`, `comm_hook` and `optimizer` share."""

import contextlib
import math
import os
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Literal, TypedDict

import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler

Script = str | os.PathLike[str]

PARTS = ("hook", "policy", "method", "optimizer")


class Keywords(TypedDict, total=False):
    group: dist.ProcessGroup | None
    bucket_mb: float
    out: Script | None
    overwrite: bool
    watch: bool
    scaler: GradScaler | Literal[False] | None
    seed: int
    steps: int | None
    steps_per_epoch: int | None
    measure_error: int | None
    timeout: timedelta | None
    args: dict[str, float | str | bool] | None


def _is_finite(value: float | str) -> bool:
    return isinstance(value, str) or math.isfinite(value)


@dataclass
class Options:
    hook: Script | None = None
    policy: Script | None = None
    method: Script | None = None
    optimizer: Script | None = None
    lr: float | None = None
    caller: Literal["attach", "comm_hook", "optimizer"] = "comm_hook"
    group: dist.ProcessGroup | None = None
    bucket_mb: float = 25
    out: Script | None = None
    overwrite: bool = False
    watch: bool = False
    scaler: GradScaler | Literal[False] | None = None
    seed: int = 0
    steps: int | None = None
    steps_per_epoch: int | None = None
    measure_error: int | None = None
    timeout: timedelta | None = None
    args: dict[str, float | str | bool] | None = None
    texts: dict[str, bytes] = field(default_factory=dict, init=False)  # of the files among PARTS

    def resolve_group(self) -> dist.ProcessGroup | None:
        if self.group is not None and not isinstance(self.group, dist.ProcessGroup):
            raise ValueError("this rank is not in the group, or that is no ProcessGroup")
        if self.group or dist.is_initialized():
            return self.group or dist.group.WORLD
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so each rank would train "
                "alone: call torch.distributed.init_process_group first"
            )
        return None

    def check(self) -> None:
        for name in (*PARTS, "out"):
            value = getattr(self, name)
            if not isinstance(value, str | os.PathLike | None):
                what = "a folder" if name == "out" else "a .lua file, or a Lua expression such as 'powersgd{rank=4}'"
                raise TypeError(f"{name} must be {what}, not {value!r}")
            if value == "":
                raise ValueError(f"{name} is empty")
        if not (self.lr is None or (type(self.lr) in (int, float) and 0 <= self.lr < math.inf)):
            raise ValueError(f"lr must be a number of 0 or more, not {self.lr!r}")
        if type(self.bucket_mb) not in (int, float) or not 0 < self.bucket_mb < math.inf:
            raise ValueError(f"bucket_mb must be a number over 0, not {self.bucket_mb!r}")
        for name, least in (("seed", 0), ("steps", 1), ("steps_per_epoch", 1), ("measure_error", 1)):
            value = getattr(self, name)
            if not ((type(value) is int and least <= value < 2**53) or (value is None and name != "seed")):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
        for name in ("watch", "overwrite"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not (self.scaler is None or self.scaler is False or isinstance(self.scaler, GradScaler)):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, or False, not {self.scaler!r}")
        if not isinstance(self.args, dict | None):
            raise TypeError(f"args must be a dict, not {self.args!r}")
        for name, value in (self.args or {}).items():
            if not (isinstance(name, str) and isinstance(value, int | float | str) and _is_finite(value)):
                raise TypeError(f"args takes names with finite numbers, strings or booleans, not {name!r}: {value!r}")

    def read_texts(self) -> dict[str, bytes]:
        """Unless they are watched, the files are read once, so that a load or a pickle has the code that has run."""
        texts = dict(self.texts)
        for path in (os.fspath(script) for script in (self.hook, self.policy, self.method, self.optimizer) if script):
            if path.lower().endswith(".lua") and path not in texts:
                with contextlib.suppress(OSError):  # Lua says why
                    texts[path] = Path(path).read_bytes()
        if not self.watch:
            self.texts = texts
        return texts

    def for_lua(self) -> dict[str, object]:
        """The fields of ddprt.HostOptions."""
        paths = {name: getattr(self, name) and os.fspath(getattr(self, name)) for name in (*PARTS, "out")}
        plain = ("lr", "caller", "bucket_mb", "overwrite", "watch", "seed", "steps", "steps_per_epoch", "measure_error")
        texts = {} if self.watch else {path: text.hex() for path, text in self.read_texts().items()}
        args = [{"name": name, "value": value} for name, value in sorted((self.args or {}).items())]
        return paths | {name: getattr(self, name) for name in plain} | {"texts": texts, "args": args}
