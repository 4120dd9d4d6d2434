"""ddprt's Lua hooks, policies and methods inside a PyTorch job. docs/pytorch.md is the manual."""

from ._attach import Sync, attach
from ._comm_hook import HookState, comm_hook
from ._errors import Error
from ._optimizer import Optimizer, optimizer

__all__ = ["Error", "HookState", "Optimizer", "Sync", "attach", "comm_hook", "optimizer"]
