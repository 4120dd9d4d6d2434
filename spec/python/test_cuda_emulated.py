"""The CUDA path under the emulation and fake_cuda.py, against the CPU path. test_gpu.py is for a real GPU."""

import gc
import os
import socket
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from fake_cuda import FakeCuda, needs_emulation
from jobs import (
    SMALL_BUCKETS,
    assert_close,
    assert_same_on_all_ranks,
    batch,
    gathered,
    loss_of,
    lua_file,
    mlp,
    rank,
    sgd,
    train,
    weights,
)
from torch.nn.parallel import DistributedDataParallel

import ddprt.torch
from ddprt.torch import _cuda, _cuda_group

pytestmark = needs_emulation

# Every kind of collective, on all ranks and in subgroups whose order is not the world's.
COLLECTIVES = """
local groups
return function(bucket)
  local world, g = bucket:comm(), bucket:buffer()
  groups = groups or { world, world:group { world.size - 1, 0 } }
  for _, comm in ipairs(groups) do
    local sum, top, first = g:clone(), g:clone(), g:clone()
    local summing = comm:allreduce(sum, "sum", { async = true })
    comm:allreduce(top, "max")
    comm:broadcast(first, comm.size - 1)
    local gathered, ones = comm:allgather(g)[1], g:clone():fill(world.rank + 1)
    comm:with_wire("f16"):allreduce(ones, "sum")
    summing:wait()
    g:add(sum):add(top):add(first):add(gathered):div(ones)
  end
  local neighbours = g:clone()
  world:sendrecv(g, (world.rank + 1) % world.size, neighbours, (world.rank - 1) % world.size)
  world:allreduce(g:add(neighbours), "mean")
end
"""


def trained(hook="allreduce", policy=None, loop=train):
    model = mlp(seed=rank())
    optimizer = sgd(model)
    sync = ddprt.torch.attach(model, optimizer, hook, policy, bucket_mb=SMALL_BUCKETS)
    loop(model, optimizer, 4)
    sync.finish()
    return weights(model)


@pytest.mark.ranks(2, 3)
def test_through_nccl_it_gives_the_cpus_results(tmp_path):
    expect_the_cpus_results(tmp_path, nccl=True)


@pytest.mark.ranks(2)
def test_staged_through_gloo_it_gives_the_cpus_results(tmp_path):
    expect_the_cpus_results(tmp_path, nccl=False)


def expect_the_cpus_results(tmp_path, nccl):
    jobs = [
        ("allreduce", None, 1e-6),
        ("fp16", None, 1e-4),  # a last bit before the rounding to 16 can change one after it
        ("powersgd{rank=2, warmup=1}", None, 1e-5),
        ("allreduce", "local_sgd{period=2}", 1e-6),
        (lua_file(tmp_path, COLLECTIVES), None, 1e-5),
    ]
    expected = [trained(hook, policy) for hook, policy, _ in jobs]
    cuda = FakeCuda(nccl)
    for (hook, policy, atol), on_cpu in zip(jobs, expected):
        on_gpu = trained(hook, policy)
        assert_close(on_gpu, on_cpu, atol)
        assert_same_on_all_ranks(on_gpu)
    assert cuda.count("launches") > 100 and cuda.count("mallocs") == 0 and cuda.count("nccl_calls") == 0
    assert any(name.startswith("allreduce") for name in cuda.collectives) == nccl
    assert cuda.current_device() == 0


def record_messages():
    """Returns a list that gets the (rank, bytes) of each group's sends."""
    groups, batch_isend_irecv = [], dist.batch_isend_irecv

    def recording(ops):
        groups.append([(op.peer, op.tensor.numel()) for op in ops if op.op is dist.isend])
        return batch_isend_irecv(ops)

    dist.batch_isend_irecv = recording
    return groups


@pytest.mark.ranks(5)
def test_between_hosts_a_share_or_a_hosts_sum_crosses_once(tmp_path):
    names = "abaab"
    socket.gethostname = lambda: names[rank()]
    FakeCuda(nccl=True)
    groups = record_messages()
    # A group has only sends and receives. This one has three ranks on one host, and one on the other.
    in_group = """return function(bucket)
      local g, comm = bucket:buffer(), bucket:comm():group { 4, 3, 2, 0 }
      if comm then
        local shares = comm:allgather(g, { equal = true })
        assert(shares[1]:eq(5):sum() + shares[2]:eq(4):sum() + shares[4]:eq(1):sum() == 3 * g:numel())
        assert(comm:broadcast(g:clone(), 0):min() == 5 and comm:allreduce(g:clone(), "mean"):min() == 3.25)
      end
      g:fill(3)
    end"""
    for hook, tensors in ("allreduce", 0), ("fp16", 1), (lua_file(tmp_path, in_group), 4 + 1 + 2):
        model = torch.nn.Linear(100, 30, bias=False)
        sync = ddprt.torch.attach(model, optimizer := sgd(model), hook)
        groups.clear()
        (model.weight * (rank() + 1)).sum().backward()
        optimizer.step()
        crossed = sum(nbytes for group in groups for peer, nbytes in group if names[peer] != names[rank()])
        assert gathered(torch.tensor(crossed)).sum() == pytest.approx(tensors * 12000, abs=64)  # with the flags
        torch.testing.assert_close(model.weight.grad, torch.full((30, 100), 3.0), rtol=1e-3, atol=0)
        sync.finish()


@pytest.mark.ranks(2)
def test_a_sendrecv_is_one_group_unless_the_script_has_a_collective_between_its_ends(tmp_path):
    FakeCuda(nccl=True)
    groups, model = record_messages(), torch.nn.Linear(5, 3, bias=False)
    swapping = """return { on_gradients = function(bucket)
      local g, other = bucket:buffer(), 1 - bucket:comm().rank
      bucket:comm():sendrecv(g, other, g, other)
    end }"""
    ddprt.torch.attach(model, optimizer := sgd(model), policy=lua_file(tmp_path, swapping))
    for is_between in False, True:
        optimizer.zero_grad()
        groups.clear()
        early = dist.all_reduce(torch.ones(1), async_op=True) if is_between and rank() == 1 else None
        (model.weight * (rank() + 1)).sum().backward()
        if is_between:
            (early or dist.all_reduce(torch.ones(1), async_op=True)).wait()
        optimizer.step()
        assert groups == ([] if is_between else [[(1 - rank(), 60)]]) and model.weight.grad.eq(2 - rank()).all()


@pytest.mark.ranks(2)
def test_a_lua_optimizer_and_a_policy_on_torchs_state_give_the_cpus_results():
    def both():
        model = mlp(seed=rank())
        method = 'groups { { "bias", sgd{lr=0.1} }, sgd{lr=0.05, momentum=0.9} }'
        train(model, ddprt.torch.optimizer(model, method, bucket_mb=SMALL_BUCKETS), 3)
        policy = "{ on_weights = function(bucket) bucket:optimizer_state().velocity:mul(0.5) end }"
        return torch.cat([weights(model), trained(policy=policy)])

    on_cpu = both()
    cuda = FakeCuda(True)
    assert_close(both(), on_cpu)
    assert cuda.count("launches") > 20


@pytest.mark.ranks(2)
def test_it_follows_the_current_stream_and_thread(tmp_path):
    # Nothing waits for this policy's work, which includes a call of cuBLAS.
    shrinking = """return { on_weights = function(bucket)
      local w = bucket:weights()
      w:copy(w:view(-1, 1):matmul(ddprt.tensor { { 0.9 } }))
    end }"""
    hook, policy = "powersgd{rank=2, warmup=0}", lua_file(tmp_path, shrinking, "policy.lua")
    expected = [trained(hook), trained(hook, policy)]
    cuda = FakeCuda(nccl=True)
    streams = [cuda.current, cuda.new_stream(), cuda.new_stream()]

    def step_elsewhere(model, optimizer, step):
        cuda.__enter__()
        streams[step % 3].wait_stream(cuda.current)
        cuda.current = streams[step % 3]
        train(model, optimizer, range(step, step + 1))
        left.append((cuda.current_device(), cuda.current is streams[step % 3]))
        cuda.__exit__(None, None, None)

    def loop(model, optimizer, steps):
        for step in range(1, steps + 1):
            (thread := threading.Thread(target=step_elsewhere, args=(model, optimizer, step))).start()
            thread.join()

    left = []
    assert_close(trained(hook, loop=loop), expected[0], 1e-5)
    assert_close(trained(hook, policy, loop), expected[1], 1e-5)
    assert left == [(0, True)] * 8


class SumInBackward(torch.autograd.Function):
    """It communicates in backward, as SyncBatchNorm does."""

    events = []

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        SumInBackward.events.append("script")
        dist.all_reduce(gradient := gradient.clone())
        return gradient


def train_with_own_collectives(model, optimizer, steps):
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        x, labels = batch(step)
        for layer in model:
            x = SumInBackward.apply(layer(x))
        (loss := torch.nn.functional.cross_entropy(x, labels)).backward()
        dist.all_reduce(loss.detach())
        optimizer.step()


@pytest.mark.ranks(2)
def test_its_collectives_keep_their_places_among_the_scripts_own(tmp_path):
    late_on_rank_1 = """
    return function(bucket)
      local comm, g, until_time = bucket:comm(), bucket:buffer(), os.clock() + 0.01
      while comm.rank == 1 and os.clock() < until_time do end
      comm:barrier()
      g:norm()
      comm:allreduce(g, "mean", { async = true })
    end
    """
    hook = lua_file(tmp_path, late_on_rank_1)
    expected = trained(hook, loop=train_with_own_collectives)
    FakeCuda(nccl=True)
    launch, events = _cuda_group.CudaGroup._launch, SumInBackward.events
    _cuda_group.CudaGroup._launch = lambda *given: events.append(threading.current_thread()) or launch(*given)
    assert_close(trained(hook, loop=train_with_own_collectives), expected)
    # Each layer has a bucket, whose flag and gradients leave before backward goes on.
    bucket = [threading.main_thread()] * 2
    assert events[-11:] == ["script", *bucket, "script", "script", *bucket, "script", "script", *bucket], events[-11:]


@pytest.mark.ranks(2)
def test_collectives_in_another_order_are_an_error_on_all_ranks():
    FakeCuda(nccl=True)
    model = mlp()
    ddprt.torch.attach(model, sgd(model))
    early = dist.all_reduce(torch.ones(1), async_op=True) if rank() == 1 else None
    with pytest.raises(ddprt.torch.Error, match="1 NCCL collectives of its own on rank 1, but 0 on rank 0"):
        loss_of(model, 1).backward()
    (early or dist.all_reduce(torch.ones(1), async_op=True)).wait()


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:.*inf or NaN")
def test_an_overflow_on_one_rank_skips_the_same_steps_as_on_the_cpu():
    def loop(model, optimizer, _):
        for step in (1, 2, 3):
            optimizer.zero_grad()
            (loss_of(model, step) * (torch.inf if (step, rank()) == (2, 1) else 1)).backward()
            optimizer.step()
            history.append(weights(model))

    history, policies = [], [None, "hierarchical{{period=1, size=2}, {period=100}}"]
    for policy in policies:
        trained("allreduce", policy, loop)
    FakeCuda(nccl=True)
    for policy in policies:
        trained("allreduce", policy, loop)
    assert_close(history[6:], history[:6])
    assert torch.equal(history[6], history[7]) and (rank() >= 2 or torch.equal(history[9], history[10]))


@pytest.mark.ranks(2)
def test_comm_hook_gives_the_cpus_results():
    def run():
        model = DistributedDataParallel(mlp(), bucket_cap_mb=SMALL_BUCKETS)
        hook = "powersgd{rank=2, warmup=1}"
        model.register_comm_hook(*ddprt.torch.comm_hook(model.module, hook, bucket_mb=SMALL_BUCKETS))
        train(model, sgd(model), 4)
        return weights(model)

    expected = run()
    FakeCuda(nccl=True)
    assert_close(run(), expected, 1e-5)


@pytest.mark.ranks(2)
def test_memory_goes_back_to_torch_and_freeing_does_not_wait(tmp_path):
    cuda = FakeCuda(nccl=True)
    trained()
    gc.collect()
    assert cuda.used_nbytes == 3 * 32 << 20  # cuBLAS's workspaces
    waits = []
    for count in (0, 20):
        hook = f"""return function(bucket)
          for _ = 1, {count} do bucket:buffer():clone():close() end
          bucket:comm():allreduce(bucket:buffer(), "mean")
        end"""
        before = cuda.count("host_waits")
        trained(lua_file(tmp_path, hook, f"{count}.lua"))
        waits.append(cuda.count("host_waits") - before)
    trained("fp16")
    gc.collect()
    assert waits[0] == waits[1] and cuda.used_nbytes == 3 * 32 << 20


@pytest.mark.ranks(2)
def test_running_out_of_memory_on_one_rank_is_an_error_on_all_and_the_next_job_runs():
    expected = trained()
    cuda = FakeCuda(nccl=True)
    model = mlp()
    ddprt.torch.attach(model, sgd(model), "fp16")
    cuda.most_nbytes = cuda.used_nbytes + (1 << 20) if rank() == 1 else cuda.most_nbytes
    with pytest.raises(ddprt.torch.Error, match="rank 1: .*CUDA out of memory"):
        loss_of(model, 1).backward()
    cuda.most_nbytes = float("inf")
    assert_close(trained(), expected)


@pytest.mark.ranks(2)
def test_a_collective_that_a_failed_rank_never_launched_is_aborted():
    cuda = FakeCuda(nccl=True)
    _cuda_group._WATCH_SECONDS = 0.01
    model, aborted = mlp(), threading.Event()
    ddprt.torch.attach(model, sgd(model))

    def refuse(*_):
        raise RuntimeError("the link is down")

    # Rank 0's calls are queued, and its GPU waits in them.
    dist.all_reduce = refuse if rank() == 1 else lambda *_: None
    dist.ProcessGroup.abort = lambda _: aborted.set()
    type(cuda.current).query = lambda _: False
    with pytest.raises(ddprt.torch.Error, match="rank 1: .*the link is down"):
        loss_of(model, 1).backward()
        assert aborted.wait(60)
        loss_of(model, 2).backward()


@pytest.mark.ranks(0)
def test_it_picks_no_gpu_itself(tmp_path):
    hook = lua_file(tmp_path, 'return function(bucket) bucket:buffer():to "cuda" end')
    with pytest.raises(ddprt.torch.Error, match="hook.lua:1: .*the model is on the CPU"):
        trained(hook)
    FakeCuda(nccl=False)
    trained()
    with pytest.raises(ValueError, match="on cuda:2, but ddprt takes one GPU a process, and has cuda:1"):
        _cuda._open(None, torch.device("cuda", 2))


LEAVES_WORK_UNDER_WAY = """
import sys, torch.distributed as dist, ddprt.torch, fake_cuda, jobs
dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
fake_cuda.FakeCuda(nccl=True)
model = jobs.mlp()
ddprt.torch.attach(model, optimizer := jobs.sgd(model), "fp16")
jobs.train(model, optimizer, 1)
jobs.loss_of(model, 2).backward()
dist.barrier()
dist.destroy_process_group()
"""


def test_python_exits_cleanly_with_a_job_open(tmp_path):
    command = [sys.executable, "-c", LEAVES_WORK_UNDER_WAY, f"file://{tmp_path}/store"]
    options = {"cwd": os.path.dirname(__file__), "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in (0, 1)]
    try:
        assert [(process.communicate(timeout=240)[1], process.returncode) for process in ranks] == [("", 0)] * 2
    finally:
        for process in ranks:
            process.kill()
