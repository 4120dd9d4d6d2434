"""One job's Lua state and communicator, and the rule that a failure on one rank is an exception on all."""

import atexit
import contextlib
import ctypes
import functools
import json
import os
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import _paths
from . import _cuda
from ._connections import Connections
from ._cuda_group import CudaGroup, uses_nccl
from ._errors import Error

_Move = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int), ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
_Fail = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_PENDING, _DONE = 1, 2
_CUT_OFF = "its messages were cut off"
_MOST_NUMBERS = 8
_NOTHING = contextlib.nullcontext()


class _Messenger(ctypes.Structure):
    """ddprt_messenger, of internal/host.h."""

    _fields_ = (("move", _Move), ("fail", _Fail))


@functools.cache
def libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """libddprt, and the library that runs Lua."""
    core = ctypes.CDLL(str(_paths.libraries() / "libddprt.so"))
    host = ctypes.CDLL(str(_paths.libraries() / "libddprt_host.so"))
    pointer, text, size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
    core.ddprt_last_error.restype = text
    core.ddprt_comm_set_timeout.argtypes = (pointer, ctypes.c_double)
    host.ddprt_host_open.restype = pointer
    host.ddprt_host_call.restype = ctypes.c_bool
    host.ddprt_host_call.argtypes = (pointer, pointer, pointer, text, text, size, pointer, ctypes.c_int)
    return core, host


# libddprt serves one thread at a time, and autograd has threads of its own.
_lock = threading.RLock()
_has_lock: Callable[[], bool] = _lock._is_owned  # type: ignore[attr-defined]
_open: set["_Native"] = set()
_dropped: list["_Native"] = []


class _Native:
    """What must be freed in order, and the memory that must outlive it. It does not refer to its Runtime."""

    def __init__(self, connections: Connections | None, timeout: timedelta) -> None:
        core, host = libraries()
        self.connections, self.pid = connections, os.getpid()
        self.kept: dict[object, object] = {}
        self.cause: BaseException | None = None
        self.gpu: _cuda.Gpu | None = None
        self.cuda_group: CudaGroup | None = None
        self.messenger = _Messenger(_Move(self._move), _Fail(self._fail))
        self.comm, self.lua = ctypes.c_void_p(), ctypes.c_void_p(host.ddprt_host_open())
        rank, hosts = (connections.rank, connections.hosts) if connections else (0, [0])
        place = rank, len(hosts), (ctypes.c_int * len(hosts))(*hosts)
        if not self.lua or core.ddprt_comm_over_messages(ctypes.byref(self.comm), ctypes.byref(self.messenger), *place):
            raise Error(core.ddprt_last_error().decode() if self.lua else "there is no memory for LuaJIT")
        core.ddprt_comm_set_timeout(self.comm, timeout.total_seconds())
        _open.add(self)

    def use_device(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        core = libraries()[0]
        self.gpu = _cuda.gpu_of(core, device)
        if self.gpu and group and self.connections and uses_nccl(group):
            self.cuda_group = CudaGroup(self.gpu, group, self.connections)
            core.ddprt_comm_use_gpu_group(self.comm, ctypes.byref(self.cuda_group.table))

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Goes round each call of libddprt, on any thread. It leaves the thread's current device as it was."""
        if not self.gpu:
            return _NOTHING
        self.gpu.follow_stream()
        return torch.cuda.device(self.gpu.device)

    def let_go(self, owner: object) -> None:
        if self.gpu and isinstance(owner, torch.Tensor):
            self.gpu.let_go(owner)

    def gpu_failure(self) -> str | None:
        """What has gone wrong where libddprt could not see it."""
        if self.gpu and self.gpu.interrupt:
            self.cause, self.gpu.interrupt = self.gpu.interrupt, None
            return _CUT_OFF
        return self.cuda_group.abort_reason if self.cuda_group else None

    def _move(self, state: Any, address: int, count: int, action: int) -> None:
        try:
            assert self.connections
            state[0] = _DONE if self.connections.move(address, count, action) else _PENDING
        except BaseException as error:  # ctypes would print it and go on, even a KeyboardInterrupt
            self.cause = self.cause or error

    def _fail(self, message: bytes) -> None:
        if self.connections:
            self.connections.fail(self.explain(message.decode(errors="backslashreplace")))

    def explain(self, message: str) -> str:
        return message.replace(_CUT_OFF, str(self.cause) or type(self.cause).__name__) if self.cause else message

    def free(self) -> None:
        """Called with the lock. A forked child, such as a data loader's, shares the sockets but not the threads."""
        if self not in _open or self.pid != os.getpid():
            return
        _open.remove(self)
        core, host = libraries()
        outputs = ctypes.byref(ctypes.c_void_p()), ctypes.byref(ctypes.c_size_t())
        with self.on_device():
            host.ddprt_host_call(*outputs, self.lua, b"close", b"", 0, None, 0)  # writes the last rows
        if self.cuda_group:
            self.cuda_group.close()
        if self.connections:
            self.connections.close()
        self.connections = None
        with self.on_device():
            core.ddprt_comm_free(self.comm)
            host.ddprt_host_close(self.lua)
            if self.gpu:
                core.ddprt_gpu_free_scratch()
            for owner in self.kept.values():
                self.let_go(owner)
        self.cuda_group = None
        self.kept.clear()


def _drop(*natives: _Native) -> None:
    """The collector can run inside one of libddprt's callbacks, and the freeing is then left for a later time."""
    _dropped.extend(natives)
    if threading.current_thread() is threading.main_thread() and not _has_lock() and _lock.acquire(blocking=False):
        try:
            while _dropped:
                _dropped.pop().free()
        finally:
            _lock.release()


@atexit.register
def _free_all() -> None:
    """The communication threads call Python, so they must end before it does."""
    _drop(*_open)


class Runtime:
    """Every rank of the group makes one at the same point. With no group there is one rank."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        connections = Connections(group, device, timeout) if group and self.size > 1 else None
        _drop()
        with _lock:
            self._native = _Native(connections, timeout)
        weakref.finalize(self, _drop, self._native)
        self.comm_address = self._native.comm.value
        self._failure: str | None = None
        self._call = libraries()[1].ddprt_host_call
        self._result, self._nbytes = ctypes.c_void_p(), ctypes.c_size_t()
        self._outputs = ctypes.addressof(self._result), ctypes.addressof(self._nbytes)
        self._numbers = (ctypes.c_double * _MOST_NUMBERS)()
        self.device = device
        try:
            with _lock:
                self._native.use_device(device, group)
        except BaseException as error:
            self.abandon(str(error) or type(error).__name__)
            raise
        self.is_on_gpu, self.uses_nccl = self._native.gpu is not None, self._native.cuda_group is not None
        self.call("load", os.fsencode(_paths.modules()))

    def follow_stream(self) -> None:
        """Comes before torch reads or writes the buckets. Each call of a verb does it too."""
        if self._native.gpu:
            with _lock:
                self._native.gpu.follow_stream()

    def let_go(self, tensor: torch.Tensor) -> None:
        """Comes before memory is dropped that work on the GPU may still use."""
        self._native.let_go(tensor)

    def restart(self) -> None:
        """Takes a new Lua state, on the same communicator. No collective may be in flight."""
        host = libraries()[1]
        with _lock, self._native.on_device():
            lua = ctypes.c_void_p(host.ddprt_host_open())
            if not lua:
                raise Error("there is no memory for LuaJIT")
            host.ddprt_host_close(self._native.lua)
            self._native.lua = lua
        self.call("load", os.fsencode(_paths.modules()))

    def gather(self, text: str) -> list[str]:
        """Every rank's text. Every rank calls it."""
        return list(json.loads(self.call("gather", text.encode(errors="backslashreplace")) or b""))

    def meet(self, key: str, seconds: float | None) -> bool:
        """See Connections.meet."""
        return not self._native.connections or self._native.connections.meet(key, seconds)

    def keep(self, key: object, owner: object) -> None:
        """Keeps memory or a callback alive for as long as Lua may use it, or until another takes its key."""
        self._native.let_go(self._native.kept.get(key))
        self._native.kept[key] = owner

    def call(self, verb: str, text: bytes = b"", *numbers: float) -> bytes | None:
        """Calls a verb of the Lua module ddprt.host. Its error ends the job."""
        self.expect_sound()
        is_sound, result = self.try_call(verb, text, *numbers)
        if not is_sound:
            self.fail((result or b"").decode(errors="backslashreplace"))
        return result

    def try_call(self, verb: str, text: bytes = b"", *numbers: float) -> tuple[bool, bytes | None]:
        """For a verb that makes no collective: returns whether it worked, and its result or its error."""
        if _has_lock():
            raise Error(
                "a signal handler cannot call ddprt while it works: set a flag, and act on it between two steps"
            )
        with _lock:
            if self._native not in _open:
                raise Error("ddprt has shut down, since Python is exiting")
            self._numbers[: len(numbers)] = list(numbers)
            with self._native.on_device():
                is_sound = self._call(
                    *self._outputs, self._native.lua, verb.encode(), text, len(text), self._numbers, len(numbers)
                )
            if self.is_on_gpu and (failure := self._native.gpu_failure()):
                return False, failure.encode()
            return is_sound, ctypes.string_at(self._result, self._nbytes.value) if self._result else None

    def ask(self, verb: str, argument: object = None, *numbers: float) -> Any:
        """As `call`, in JSON. A verb that returns nothing gives an empty dict."""
        result = self.call(verb, b"" if argument is None else json.dumps(argument).encode(), *numbers)
        return json.loads(result) if result else {}

    def callback(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wraps what Lua calls, so that its exception is raised once Lua has returned."""
        native = self._native

        def guarded(*arguments: object) -> None:
            try:
                function(*arguments)
            except BaseException as error:
                native.cause = native.cause or error

        return guarded

    def has_failed(self) -> bool:
        return self._failure is not None

    def expect_sound(self) -> None:
        if self._failure is not None:
            raise Error(f"the job has failed, and needs a new attach or comm_hook: {self._failure}")

    def abandon(self, message: str) -> str:
        """Ends the job, and tells the other ranks why. Returns its first failure, which may be another rank's."""
        connections = self._native.connections
        if self._failure is None:
            self._failure = self._native.explain(message)
            if connections:
                self._failure = connections.fail(self._failure)
            self.try_call("close")  # writes the last rows, before a launcher ends this process
            if connections:
                connections.wait_until_all_know()
        return self._failure

    def fail(self, message: str) -> NoReturn:
        failure, cause = self.abandon(message), self._native.cause
        self._native.cause = None
        if cause and not isinstance(cause, ConnectionError):
            raise cause
        raise Error(failure)
