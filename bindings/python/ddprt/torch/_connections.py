"""Gloo connections among a process group's ranks, which carry ddprt's messages and the news of a failure.

They are apart from the group's own. Gloo matches collectives by their order, and ours start whenever a hook is ready,
so on shared connections they could be taken for the script's. And closing them stops every wait, yet leaves the
script's group usable.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

_SMALL_NBYTES = 1 << 16  # DDPRT_SMALL_MESSAGE_NBYTES
_POSTED_AHEAD = 2
_SMALL_TAGS = 1 << 30  # ddprt's own are all below
_UNUSED_TAG = _SMALL_TAGS
_FAILURE, _INFORMED = "failure", "informed"
_SECONDS_FOR_OTHERS = 3.0
_WAIT, _START = 1, 2  # ddprt_messages_action

# A peer, and what waits for a message to it or from it.
_Started = tuple[int, Callable[[], object]]


class Message(ctypes.Structure):
    """ddprt_message, of internal/host.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("nbytes", ctypes.c_size_t),
        ("peer", ctypes.c_int),
        ("tag", ctypes.c_int),
        ("is_sent", ctypes.c_bool),
        ("is_of_collective", ctypes.c_bool),
    )


class _Inbox:
    """Receives for one peer's small messages, posted ahead.

    Gloo sends nothing until the receive is posted, and that handshake costs more than the message. It takes a message
    that is shorter than the buffer.
    """

    def __init__(self, gloo: Any, peer: int, tag: int) -> None:
        self._gloo, self._peer, self._tag = gloo, peer, tag
        self._posted: deque[tuple[dist.Work, torch.Tensor]] = deque()
        for _ in range(_POSTED_AHEAD):
            self._post(torch.frombuffer(bytearray(_SMALL_NBYTES), dtype=torch.uint8))

    def _post(self, buffer: torch.Tensor) -> None:
        self._posted.append((self._gloo.recv([buffer], self._peer, self._tag), buffer))

    def receive(self, address: int, nbytes: int) -> None:
        if not self._posted:
            raise RuntimeError("the connection is closed")
        work, buffer = self._posted.popleft()
        work.wait()
        ctypes.memmove(address, buffer.data_ptr(), nbytes)
        with contextlib.suppress(RuntimeError):  # the peer may have ended since, and this message still counts
            self._post(buffer)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)  # MPI's has none
    return options._timeout if options else dist.default_pg_timeout


def _open_store(group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> dist.Store:
    """A store under a prefix that no other job has. A group that MPI started has none, so rank 0 serves one."""
    server = None
    if group.rank() == 0 and dist.get_backend(group) == "mpi":
        server = dist.TCPStore(socket.gethostname(), 0, None, True, timeout, wait_for_workers=False)
    shared = [(secrets.token_hex(8), server and (server.host, server.port))]
    dist.broadcast_object_list(shared, dist.get_global_rank(group, 0), group, device)
    token, address = shared[0]
    store = server or (dist.TCPStore(*address, None, False, timeout) if address else group.get_group_store())
    return dist.PrefixStore(f"ddprt/{token}", store)


@contextlib.contextmanager
def _batch_threads() -> Iterator[None]:
    """Threads that start in here inherit SCHED_BATCH, so on waking they do not preempt another.

    Gloo's thread spins on a lock that a sender holds. Where the ranks compute on every core, it would often preempt
    that sender, and spin for a whole time slice.
    """
    is_changed = False
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Connections:
    """Every rank of the group makes one at the same point."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._store = _open_store(group, device, timeout)
        with _batch_threads() if device.type == "cpu" else contextlib.nullcontext():
            gloo = dist.ProcessGroupGloo(self._store, self.rank, self.size, timeout)
        self._gloo = cast(Any, gloo)  # torch's type stubs lack its methods
        host = torch.tensor(list(hashlib.sha256(socket.gethostname().encode()).digest()), device="cpu")
        hosts = [torch.empty_like(host) for _ in range(self.size)]
        self._gloo.allgather([hosts], [host]).wait()
        numbers: dict[bytes, int] = {}
        self.hosts = [numbers.setdefault(bytes(other.tolist()), len(numbers)) for other in hosts]
        self._timeout = timeout
        self._started: dict[int, list[_Started]] = {}
        self._pending: dict[int, Future[None]] = {}
        self._inboxes: dict[tuple[int, int], _Inbox] = {}
        self._failing = threading.Lock()
        self._failure: str | None = None

    def move(self, address: int, count: int, action: int) -> bool:
        """Starts the messages at an address, unless it has, and may test or wait. Returns whether they are done."""
        if address in self._pending:
            if not self._pending[address].done():
                return False
            self._pending.pop(address).result()
            return True
        works = self._started.pop(address, None) or list(map(self._start, (Message * count).from_address(address)))
        if action == _START:
            self._started[address] = works
            return False
        if action == _WAIT:
            self._wait(works)
            return True
        # Gloo's sends and receives cannot be tested, only waited for.
        self._pending[address] = Future()
        threading.Thread(target=self._wait_aside, args=(works, self._pending[address]), daemon=True).start()
        return False

    def _start(self, message: Message) -> _Started:
        peer, tag, nbytes = message.peer, message.tag, message.nbytes
        is_small = message.is_of_collective and nbytes <= _SMALL_NBYTES
        try:
            if is_small and not message.is_sent:
                if (peer, tag) not in self._inboxes:
                    self._inboxes[peer, tag] = _Inbox(self._gloo, peer, _SMALL_TAGS + tag)
                return peer, functools.partial(self._inboxes[peer, tag].receive, message.data, nbytes)
            memory = torch.frombuffer((ctypes.c_char * nbytes).from_address(message.data), dtype=torch.uint8)
            start = self._gloo.send if message.is_sent else self._gloo.recv
            return peer, start([memory], peer, tag + is_small * _SMALL_TAGS).wait
        except RuntimeError as error:
            raise self._explain(peer, error) from None

    def _wait(self, works: list[_Started]) -> None:
        for peer, wait in works:
            try:
                wait()
            except RuntimeError as error:
                raise self._explain(peer, error) from None

    def _wait_aside(self, works: list[_Started], done: Future[None]) -> None:
        try:
            self._wait(works)
            done.set_result(None)
        except ConnectionError as error:
            done.set_exception(error)

    def _explain(self, peer: int, error: RuntimeError) -> ConnectionError:
        if "Timed out" in str(error):
            seconds = self._timeout.total_seconds()
            return ConnectionError(f"rank {peer} has not come in {seconds:g} seconds: it is stuck, or somewhere else")
        return ConnectionError(f"rank {peer} has ended, or its connection is lost")

    def meet(self, key: str, seconds: float | None) -> bool:
        """Says that this rank is here. With `seconds` it waits for the others, and all that wait get one answer."""
        self._store.set(f"{key}/{self.rank}", "")
        if seconds is None:
            return True
        everyone, deadline = [f"{key}/{rank}" for rank in range(self.size)], time.monotonic() + seconds
        while not self._store.check(everyone) and time.monotonic() < deadline:
            time.sleep(0.005)
        return self._store.compare_set(key, "", "yes" if self._store.check(everyone) else "no") == b"yes"

    def fail(self, message: str) -> str:
        """Ends every rank's messages. Returns the job's first failure, which may be another rank's."""
        with self._failing:
            if self._failure is None:
                self._failure = mine = f"rank {self.rank}: {message}"
                with contextlib.suppress(RuntimeError):  # the store has gone with the rank that served it
                    self._failure = self._store.compare_set(_FAILURE, "", mine).decode()
                    self._store.add(_INFORMED, 1)
                self.close()
            return self._failure

    def known_failure(self) -> str | None:
        """The failure that any rank has told of."""
        with contextlib.suppress(RuntimeError):
            if self._store.check([_FAILURE]):
                return self._store.get(_FAILURE).decode()
        return self._failure

    def wait_until_all_know(self) -> None:
        """This process may serve the store, and is likely to end next."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHERS
        with contextlib.suppress(RuntimeError):
            while self._store.add(_INFORMED, 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.01)

    def close(self) -> None:
        """Gloo's `abort` does nothing, but a receive that times out closes all connections, and ends all waits."""
        for peer in range(self.size):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.frombuffer(bytearray(1), dtype=torch.uint8)], peer, _UNUSED_TAG).wait(
                        timedelta(milliseconds=1)
                    )
