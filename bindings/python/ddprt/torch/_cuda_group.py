"""Collectives of CUDA tensors, as calls of the job's own NCCL process group on ddprt's communication stream."""

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ._connections import Connections
from ._cuda import Gpu

_SUM, _MAX, _BROADCAST, _ALLGATHER, _SEND, _RECV = range(6)
_REDUCTIONS = {_SUM: (dist.ReduceOp.SUM, torch.float32), _MAX: (dist.ReduceOp.MAX, torch.int32)}
_WATCH_SECONDS = 2.0


class _Call(ctypes.Structure):
    """ddprt_gpu_call, of device/gpu_host.h."""

    _fields_ = (
        ("kind", ctypes.c_int),
        ("peer", ctypes.c_int),
        ("sent", ctypes.c_size_t),
        ("received", ctypes.c_size_t),
        ("nbytes", ctypes.c_size_t),
    )


_Launch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_bool), ctypes.c_void_p, ctypes.POINTER(_Call), ctypes.c_int, ctypes.c_size_t
)
_Count = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class _Table(ctypes.Structure):
    """ddprt_gpu_group, of device/gpu_host.h."""

    _fields_ = (("launch", _Launch), ("count_own", _Count))


def uses_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in dist.get_backend_config(group) and os.environ.get("DDPRT_NCCL") != "0"


class CudaGroup:
    """`table` is for libddprt. `close` must come before the connections are closed."""

    def __init__(self, gpu: Gpu, group: dist.ProcessGroup, connections: Connections) -> None:
        self._gpu, self._group, self._connections = gpu, group, connections
        self.table = _Table(_Launch(self._launch), _Count(self._count_own))
        self.abort_reason: str | None = None  # once it is set, results on the GPU are garbage
        self._backend: Any = group._get_backend(gpu.device)  # the group itself may answer for its CPU backend
        self._not_own = self._collectives()
        self._stream: torch.cuda.Stream | None = None
        self._launches = 0
        self._is_closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ddprt NCCL watcher", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._is_closed.set()
        self._watcher.join()

    def _collectives(self) -> int:
        return int(self._backend._get_sequence_number_for_group())

    def _count_own(self, count: Any) -> None:
        count[0] = self._collectives() - self._not_own

    def _launch(self, is_queued: Any, problem: int, calls: Any, count: int, handle: int) -> None:
        try:
            before, self._stream = self._collectives(), self._gpu.stream_of(handle)
            with torch.cuda.stream(self._stream):
                if calls[0].kind in (_SEND, _RECV):
                    self._exchange(calls[:count])
                else:
                    self._collective(calls[0])
            self._launches += 1
            self._not_own += self._collectives() - before
            is_queued[0] = True
        except BaseException as error:
            self._gpu.report(problem, error)

    def _tensor(self, address: int, nbytes: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """It owns nothing: libddprt keeps the memory until its stream has passed the collective."""
        storage = torch._C._construct_storage_from_data_pointer(address, self._gpu.device, nbytes)
        return torch.empty(0, dtype=dtype, device=self._gpu.device).set_(storage, 0, (nbytes // dtype.itemsize,), (1,))

    def _collective(self, call: _Call) -> None:
        """With NCCL these make the current stream wait, and not the host."""
        group = self._group
        if call.kind == _BROADCAST:
            dist.broadcast(self._tensor(call.received, call.nbytes), dist.get_global_rank(group, call.peer), group)
        elif call.kind == _ALLGATHER:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its earlier name
            gather(self._tensor(call.received, call.nbytes * group.size()), self._tensor(call.sent, call.nbytes), group)
        else:
            op, dtype = _REDUCTIONS[call.kind]
            dist.all_reduce(self._tensor(call.received, call.nbytes, dtype), op, group)

    def _exchange(self, calls: Sequence[_Call]) -> None:
        """In a batch they use the group's communicator. A lone `isend` would open another for each pair of ranks."""
        ops = [
            dist.P2POp(
                dist.isend if call.kind == _SEND else dist.irecv,
                self._tensor(call.sent or call.received, call.nbytes),
                dist.get_global_rank(self._group, call.peer),
                self._group,
            )
            for call in calls
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    def _watch(self) -> None:
        """A rank that fails between the check and its launch leaves the others' GPUs waiting until NCCL is aborted."""
        seen = finished = 0
        while not self._is_closed.wait(_WATCH_SECONDS):
            if not self._stream or self._launches != seen or seen == finished:
                seen = self._launches
            elif self._stream.query():
                finished = seen
            elif failure := self._connections.known_failure():
                self.abort_reason = failure
                self._group.abort()
                return
