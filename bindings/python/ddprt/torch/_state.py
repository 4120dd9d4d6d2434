"""`state_dict` and `load_state_dict`: one rank's state of the hook and the policy."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _model, _state_values
from ._errors import Error
from ._job import Job
from ._state_values import Tensors

_FORMAT, _VERSION = "ddprt-state", 1
_FIELDS = {"rank": int, "ranks": int, "index": str, "tensors": Mapping, "digests": Mapping, "own": Mapping}
_SECONDS_FOR_OTHERS = 20

_IN_FLIGHT = (
    "state_dict() needs every rank here, since an asynchronous reduction is in flight that has further collectives to "
    "make, but not all came in {} seconds. Call it on every rank, after a barrier if some are slow. The run can go on"
)
_OTHER_WEIGHTS = "rank {}'s weights are not those that its state was saved with"
_LOST_WEIGHTS = (
    ", and the ranks' weights differed then. Load the model's before load_state_dict(), which gives each rank its own "
    "in place of rank 0's, or load each rank's own file after attach"
)


def request_of(job: Job, **more: object) -> dict[str, object]:
    """A ddprt.StateRequest."""
    named = job.model.named_parameters()
    described = {_model.plain_name(name): f"{p.dtype} {list(p.shape)}" for name, p in named}
    return {"described": described, "optimizer": None, "folder": None} | more


def expect_between_steps(job: Job, what: str) -> None:
    job.runtime.expect_sound()
    if job.is_step_open:
        raise Error(f"{what} comes between two steps, but a backward has run and its optimizer.step() has not")


def check_together(job: Job, check: Callable[[], object]) -> None:
    """Raises on every rank if `check` does on any, and leaves the job as it was."""
    problem = None
    try:
        check()
    except Exception as error:
        problem = error
    problems = job.runtime.gather(f"{problem}" if problem else "")
    if problem:
        raise problem
    for rank, text in enumerate(problems):
        if text:
            raise Error(f"rank {rank}: {text}")


def warn_of_lost(news: dict[str, Any]) -> None:
    if news.get("lost"):
        warnings.warn(f"ddprt: a state cannot hold {news['lost']}, so a resume may not be the same run", stacklevel=4)


def examine(job: Job, request: dict[str, object], what: str) -> dict[str, Any]:
    """Raises on every rank unless the job can go on from the state, and leaves the job as it was."""
    news: dict[str, Any] = job.runtime.ask("examine", request)
    if "refused" in news:
        raise Error(f"cannot load {what}: {news['refused']}")
    if news["changes"]:
        warnings.warn(f"ddprt: since {what} was saved, {'; '.join(news['changes'])}", stacklevel=4)
    return news


def restore(job: Job, request: dict[str, object], load_model: Callable[[Tensors], None]) -> None:
    """The scripts start again, since a state holds only what differs from their start."""
    with job.failing_together():
        job.reopen()
        news = job.buckets.ask_with_weights("restore", request)
        load_model(_state_values.take(job.runtime, news["tensors"]))
        job.is_stopped = job.ask_policy("resume")["stopped"]


def expect_weights(job: Job, digest: str, are_apart: bool) -> None:
    """The script may load its weights after the state, so they are compared at the next step."""

    def compare() -> None:
        if _state_values.digest(job.runtime, job.parameters.values()) == digest:
            return
        problem = _OTHER_WEIGHTS.format(job.runtime.rank)
        if are_apart:
            raise Error(problem + _LOST_WEIGHTS)
        warnings.warn(f"ddprt: {problem}, so this is not the same run", stacklevel=1)

    job.before_next_step = compare


def _replicated(job: Job) -> dict[str, Tensors]:
    """What attach replaces with rank 0's."""
    prefixes = {module: _model.plain_name(name + ".").lstrip(".") for name, module in job.model.named_modules()}
    buffers = {prefixes[module] + name: module._buffers[name] for module, name in _model.persistent_buffers(job.model)}
    dense = {name: b for name, b in buffers.items() if b is not None and b.layout == torch.strided}
    return {"parameters": dict(job.parameters), "buffers": dense}


def _complete_reductions(job: Job) -> None:
    """Makes no collective unless every rank is known to be here."""
    news = job.runtime.ask("complete", None, True)
    key = f"state_dict/{job.openings}/{news['step']}"
    if not job.runtime.meet(key, _SECONDS_FOR_OTHERS if news["are_left"] else None):
        raise Error(_IN_FLIGHT.format(_SECONDS_FOR_OTHERS))
    if news["are_left"]:
        job.runtime.ask("complete", None, False)


def state_dict(job: Job, *, is_in_ddp: bool = False, has_own_buffers: bool = False) -> dict[str, Any]:
    expect_between_steps(job, "state_dict()")
    for bucket in job.buckets.all:
        bucket.read_weights()
    _complete_reductions(job)
    runtime, replicated = job.runtime, _replicated(job)
    news = runtime.ask("flatten", request_of(job))
    if "refused" in news:
        raise Error(f"cannot save the state: {news['refused']}")
    warn_of_lost(news)
    are_apart = news["is_excused"] or not (news["are_equal"] or is_in_ddp)
    may_differ = {"parameters": are_apart, "buffers": are_apart or has_own_buffers}
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "rank": runtime.rank,
        "ranks": runtime.size,
        "index": news["index"],
        "tensors": _state_values.take(runtime, news["tensors"]),
        "digests": {kind: _state_values.digest(runtime, named.values()) for kind, named in replicated.items()},
        "own": {
            kind: {name: tensor.detach().to("cpu", copy=True) for name, tensor in named.items()}
            for kind, named in replicated.items()
            if may_differ[kind] and runtime.size > 1 and named
        },
    }


def expect_state(state: object) -> None:
    if not (isinstance(state, Mapping) and state.get("format") == _FORMAT):
        raise Error("this is not what ddprt's state_dict() returned")
    if state.get("version") != _VERSION:
        raise Error(f"the state has version {state.get('version')}, which needs a newer ddprt")
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise Error(f"the state is damaged: its '{name}' is {state.get(name)!r:.40}")


def _expect_own(job: Job, state: Mapping[str, Any], may_be_anothers: bool) -> None:
    rank, size = job.runtime.rank, job.runtime.size
    if state["ranks"] != size:
        raise Error(
            f"the state was saved on {state['ranks']} ranks, and this job has {size}: to go on with another number, "
            "use sync.save and sync.load"
        )
    if state["rank"] != rank and not may_be_anothers:
        raise Error(
            f"rank {rank} was given rank {state['rank']}'s state, but each rank has its own: save a file on every "
            "rank, or use sync.save and sync.load"
        )


def _take_own_back(job: Job, state: Mapping[str, Any]) -> None:
    """Where a rank has rank 0's tensors, from attach's broadcast or from one file for all, it gets its own."""
    for kind, named in _replicated(job).items():
        firsts = job.runtime.gather(state["digests"][kind])[0]
        if kind in state["own"] and _state_values.digest(job.runtime, named.values()) == firsts:
            for name, tensor in named.items():
                tensor.detach().copy_(state["own"][kind][name])


def load_state_dict(job: Job, state: Mapping[str, Any], is_unpickled: bool = False) -> None:
    job.runtime.expect_sound()
    lent: Tensors = {}
    request = request_of(job)

    def check() -> None:
        expect_state(state)
        _expect_own(job, state, is_unpickled)
        lent.update({name: _state_values.on_host(tensor) for name, tensor in state["tensors"].items()})
        request.update(index=state["index"], tensors=_state_values.lend(lent))

    check_together(job, check)
    examine(job, request, "the state")
    restore(job, request, lambda _: None if is_unpickled else _take_own_back(job, state))
    if not is_unpickled:
        expect_weights(job, state["digests"]["parameters"], "parameters" in state["own"])
