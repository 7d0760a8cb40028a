"""Without shared memory, a collective that all ranks expect leaves beside its header."""

import itertools

import pytest
import torch

import shardwise as sw
from jobs import start as start
from ranks import on_mesh
from shardwise._comm import agreement, collectives, lanes, lineage, world
from shardwise._comm.sockets import Sockets
from shardwise._comm.transport import Collective

labels = itertools.count()


@pytest.fixture
def run(mesh, monkeypatch):
    """Runs a collective in a new lane on gloo, and returns its result and what this rank did first."""
    monkeypatch.setenv("SHARDWISE_SHARED_MEMORY", "0")
    label, order, size = f"host forecast {next(labels)}", [], len(mesh.ranks)
    for owner, name, step in ((world.current.backend, "start", "data"), (Sockets, "exchange", "header")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, original=original, step=step: order.append(step) or original(*a))

    def run(kind, tensor):
        rows = {"all_gather": len(tensor) * size, "reduce_scatter": len(tensor) // size}
        buffers = [tensor.new_empty(rows[kind]), tensor] if kind in rows else [tensor]
        order.clear()
        collectives.run(Collective(kind, mesh.ranks, max(b.nbytes for b in buffers), lane=label), *buffers)
        return buffers[0].tolist(), order[0]

    yield run
    assert isinstance(lanes.current().of(mesh.ranks, label).link, Sockets)


def ones(count):
    return torch.ones(count, device="cpu")


@on_mesh((2,), (3,))
def test_steps_that_repeat_wait_for_no_header(mesh, run):
    size = len(mesh.ranks)
    for _ in range(3):
        found = [run(kind, ones(size)) for kind in ("all_reduce", "all_gather", "all_reduce", "reduce_scatter")]
        found.append(run("broadcast", ones(2) + sw.rank()))
        assert [values for values, _ in found] == [[size] * size, [1] * size**2, [size] * size, [size], [1, 1]]
    assert {first for _, first in found} == {"data"}
    assert run("all_reduce", ones(7)) == ([size] * 7, "header")


@on_mesh((2,), (3,))
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather"])
@pytest.mark.parametrize("difference", ["size", "kind", "lineage"])
def test_a_rank_that_breaks_the_habit_stops_all_and_nothing_is_lost(mesh, run, kind, difference):
    for _ in range(5):
        expected, first = run(kind, ones(4))
    assert first == "data"
    odd = difference if sw.rank() == 1 else None
    tensor = ones(9 if odd == "size" else 4)
    with pytest.raises(agreement.Disagreement), lineage.labelled("other" if odd == "lineage" else "same"):
        run("broadcast" if odd == "kind" else kind, tensor)
    assert tensor.unique().tolist() == [1]
    assert run(kind, ones(4)) == (expected, "data")


@pytest.mark.slow
def test_ranks_whose_head_starts_never_meet_still_end(start):
    body = """
        start_mesh()
        other = sw.ProcessMesh([1, 0], ["dp"])
        y = sw.shard_tensor(torch.ones(2), other, ["dp"])
        for _ in range(5):
            x.sum(), y.sum()
        try:
            (x if rank else y).sum()
        except RuntimeError as error:
            say(error)
    """
    job = start(body, "-n 2", SHARDWISE_SHARED_MEMORY="0")
    assert job.finish() == 0 and job.output.count("ranks wait for each other") == 2
