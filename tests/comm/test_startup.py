"""How a job starts and ends on a cluster. NCCL's part is played by functions that note what they are asked."""

import os
import sys
import threading
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from jobs import start as start
from ranks import on_cuda, on_mesh
from shardwise._comm import c10d, startup, world


@pytest.mark.parametrize(
    ("gpus", "backend"), [("abc", "cpu:gloo,cuda:nccl"), ("aba", "gloo"), ("ab-", "gloo"), ("---", "gloo")]
)
def test_ranks_that_each_see_one_gpu_choose_one_backend(monkeypatch, gpus, backend):
    store, chosen = dist.HashStore(), []
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(startup, "_own_keys", lambda store: store)
    properties = lambda _: types.SimpleNamespace(uuid=threading.current_thread().name)  # noqa: E731
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)

    def choose(gpu):
        chosen.append(startup._choose_backend(store, len(gpus), torch.device("cpu" if gpu == "-" else "cuda:0")))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks = [threading.Thread(target=choose, args=(gpu,), name=gpu) for gpu in gpus]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, ranks))
    assert chosen == [backend] * 3
    assert len(caught) == (backend == "gloo" and gpus != "---")


@pytest.mark.parametrize(
    ("error", "size", "ending"), [(None, 1, "destroy"), (KeyError(), 1, "abort"), (None, 2, "abort")]
)
def test_only_ranks_that_all_end_well_wait_for_each_other_at_exit(monkeypatch, error, size, ending):
    calls = []
    monkeypatch.setattr(sys, "last_value", error, raising=False)
    monkeypatch.setattr(startup, "_TIME_TO_LEAVE_TOGETHER", startup._TIME_TO_LEAVE_TOGETHER / 100)
    monkeypatch.setattr(dist, "get_backend", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(dist, "get_world_size", lambda: size)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroy"))
    monkeypatch.setattr(c10d, "default_store", dist.HashStore)
    monkeypatch.setattr(c10d, "abort_all", lambda: calls.append("abort"))
    startup.end_groups()
    assert calls == [ending]


@on_cuda((2,))
@pytest.mark.parametrize("is_double", [False, True])
def test_backward_has_one_order_as_it_runs_on_one_thread(mesh, is_double):
    model, scale = nn.Linear(4, 4), nn.Parameter(torch.ones((), device="cpu"))
    x, threads = sw.shard_tensor(torch.ones(4, 4), mesh, ["x", None]), set()
    for parameter in (scale, model.weight):
        parameter.register_hook(lambda _: threads.add(threading.current_thread()))
    loss = (model(x) * scale).square().sum()
    if is_double:
        loss = torch.autograd.grad(loss, model.weight, create_graph=True)[0].square().sum()
    loss.backward()
    assert threads == {threading.current_thread()}


@pytest.mark.slow
def test_a_large_job_opens_no_socket_for_each_peer(start):
    body = """
        import psutil, shardwise._comm.world as world
        world.MOST_FULLY_CONNECTED = 2
        start_mesh()
        model = sw.fully_shard(torch.nn.Linear(2, 64), mesh, "dp")
        for _ in range(2):
            model(x).sum().backward()
        sw.barrier()
        say(sum((line.pid, line.status) == (os.getpid(), "ESTABLISHED") for line in psutil.net_connections()))
        sw.barrier()
    """
    job = start(body, "-n 12", SHARDWISE_SHARED_MEMORY="0")
    assert job.finish() == 0, job.errors
    # Two groups that are fully connected would take 22 beside the 8 for headers.
    assert max(map(int, job.lines)) < 22


@pytest.mark.slow
def test_the_exit_waits_for_a_gloo_thread_that_is_still_freeing_a_tensor(start):
    body = """
        import threading, torch.distributed as dist
        start_mesh()
        kept, is_freeing = dist.group.WORLD, threading.Event()

        class Slow:
            def __del__(self, now=time.monotonic):
                is_freeing.set()
                end = now() + 3 * (rank == 0)
                while now() < end:
                    pass

        if rank == 1:
            wait_for("ready-0")
        tensor = torch.ones(1)
        tensor.attribute = Slow()
        dist.all_reduce(tensor, async_op=True)
        del tensor
        ready()
        is_freeing.wait()
    """
    job = start(body, "-n 2")
    assert job.finish() == 0, job.errors


@on_mesh((2,))
def test_only_the_threads_of_our_groups_wait_for_their_turn(mesh):
    before = set(os.listdir("/proc/self/task"))
    world.current.backend.group(mesh.grid.ranks, "for this test")
    policies = {os.sched_getscheduler(int(thread)) for thread in set(os.listdir("/proc/self/task")) - before}
    assert policies == {os.SCHED_BATCH} and os.sched_getscheduler(0) == os.SCHED_OTHER
