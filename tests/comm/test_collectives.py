"""`_comm` on a real backend, where gloo and NCCL differ from torch's own arithmetic, or from each other."""

import math

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from ranks import on_mesh
from shardwise._comm import background, collectives, p2p, world
from shardwise._comm.mailbox import Label, Mailbox, open_lanes

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INEXACT = [*FLOATS, torch.complex64, torch.complex128]
DTYPES = [*INEXACT, torch.float8_e4m3fn, torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint32, torch.long]
SHUFFLED = (2, 0, 1)


def values(rank, dtype, count=6):
    """Small whole numbers, so that sums are exact in any order."""
    real = (torch.arange(count) + rank) % 4
    return (real + 1j * rank if dtype.is_complex else real).to(dtype)


def total(ranks, dtype):
    return sum(values(rank, torch.complex128 if dtype.is_complex else torch.long) for rank in ranks).to(dtype)


def assert_equal(got, want):
    assert got.dtype == want.dtype
    torch.testing.assert_close(got.to(torch.complex128), want.to(torch.complex128), rtol=0, atol=0, equal_nan=True)
    assert got.dtype is not torch.bool or (got.view(torch.uint8) <= 1).all()


@on_mesh((3,))
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_dtype_in_a_group_whose_ranks_are_out_of_order(mesh, mode):
    me = sw.rank()
    mine = slice(2 * SHUFFLED.index(me), 2 * SHUFFLED.index(me) + 2)
    for dtype in DTYPES:
        with mode():
            own, rows, summed = values(me, dtype), [values(rank, dtype) for rank in SHUFFLED], total(SHUFFLED, dtype)
            assert_equal(collectives.all_gather(own, SHUFFLED), torch.cat(rows))
            assert_equal(torch.cat(background.start_gather(own, SHUFFLED)()), torch.stack(rows))
            assert_equal(collectives.all_to_all(own, [2] * 3, [2] * 3, SHUFFLED), torch.cat([r[mine] for r in rows]))
            assert_equal(collectives.reduce_scatter(own, SHUFFLED), summed[mine])
            assert_equal(background.start_sum(own.clone(), SHUFFLED)(), summed)
            collectives.all_reduce(reduced := own.clone(), SHUFFLED)
            assert_equal(reduced, summed)
            collectives.all_reduce(few := own[:3].clone(), SHUFFLED, "sum", "a test")
            assert_equal(few, summed[:3])
            for source, root in ((None, SHUFFLED[0]), (1, 1)):
                collectives.broadcast(copy := own.clone(), SHUFFLED, source)
                assert_equal(copy, values(root, dtype))
            assert_equal(own, values(me, dtype))


@on_mesh((3,))
@pytest.mark.parametrize("by_all_to_all", [True, False], ids=["as with gloo", "as with nccl"])
def test_background_collectives_outlive_their_buffers_and_end_in_any_order(mesh, monkeypatch, by_all_to_all):
    monkeypatch.setattr(background, "_prefers_all_to_all", lambda *_: by_all_to_all)
    me, started = sw.rank(), []
    for dtype in INEXACT:

        def fill(blocks, dtype=dtype):
            for first, rows in blocks:
                for position, row in enumerate(rows, first):
                    row.copy_(values(me, dtype) * (position + 1))

        gather = background.start_gather(values(me, dtype), SHUFFLED)
        started += [(dtype, gather, background.start_scattered_sum(fill, torch.empty(6, dtype=dtype), SHUFFLED))]
        torch.full((12,), math.nan, dtype=dtype)  # takes the memory of a buffer that was freed too early
    for dtype, gather, scatter in started[:: 1 if me else -1]:
        assert_equal(scatter(), total(SHUFFLED, dtype) * (SHUFFLED.index(me) + 1))
        assert_equal(torch.cat(gather()), torch.stack([values(rank, dtype) for rank in SHUFFLED]))


@on_mesh((3,))
@pytest.mark.parametrize(("op", "reduce"), [("max", torch.amax), ("min", torch.amin)])
def test_an_extreme_keeps_a_nan_whichever_rank_holds_it(mesh, op, reduce):
    special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0, -1e-7, -2.5, 3])
    for dtype in FLOATS:
        terms = torch.cartesian_prod(special, special, special)[:510].T.to(dtype)
        pending = sw.from_local(terms[sw.rank()], mesh, [sw.Partial(op)])
        assert_equal(sw.reshard(pending, mesh, [sw.Shard(0)]).full(), reduce(terms, 0))
        assert_equal(pending.full(), reduce(terms, 0))
        for holder in range(3):
            term = torch.tensor([math.nan if sw.rank() == holder else 1, sw.rank() - 1.5], dtype=dtype)
            want = torch.tensor([math.nan, 0.5 if op == "max" else -1.5], dtype=dtype)
            assert_equal(sw.from_local(term, mesh, [sw.Partial(op)]).full(), want)


@on_mesh((3,))
def test_reductions_that_backends_lack(mesh):
    large = torch.full((6,), 60000, dtype=torch.float16)
    assert_equal(sw.from_local(large, mesh, [sw.Partial("avg")]).full(), large)
    flags = torch.arange(6) <= sw.rank()
    assert_equal(sw.from_local(flags, mesh, [sw.Partial("max")]).full(), torch.arange(6) <= 2)
    assert_equal(sw.from_local(flags, mesh, [sw.Partial("min")]).full(), torch.arange(6) <= 0)
    with pytest.raises(ValueError, match="complex numbers have no max"):
        sw.from_local(values(0, torch.complex64), mesh, [sw.Partial("max")]).full()


@on_mesh((2,))
def test_views_whose_memory_is_not_their_values(mesh):
    """Backends read memory: they know no strides, and no flag that conjugates or negates."""
    me, both = sw.rank(), (0, 1)
    for view in (torch.conj, lambda z: z.conj().imag, lambda z: z.real[::2], lambda z: z[:1].conj().imag):
        rows = [view(values(rank, torch.complex64)) for rank in both]
        assert_equal(collectives.all_gather(rows[me], both), torch.cat(rows))
        collectives.all_reduce(reduced := view(values(me, torch.complex64)), both)
        assert_equal(reduced, rows[0] + rows[1])
        collectives.broadcast(copy := view(values(me, torch.complex64)), both, 1)
        assert_equal(copy, rows[1])
        arrived = torch.empty(len(rows[0]), dtype=rows[0].dtype)
        p2p.send_and_receive({1 - me: rows[me]}, {1 - me: arrived})
        assert_equal(arrived, rows[1 - me])


@on_mesh((3,))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.complex64], ids=str)
def test_uneven_and_empty_buffers(mesh, dtype):
    me, everyone = sw.rank(), (0, 1, 2)
    for counts in ([[0, 0, 0], [0, 1, 4], [0, 2, 0]], [[0, 3, 0], [0, 0, 0], [0, 0, 0]], [[0] * 3] * 3):
        parts = [values(rank, dtype, sum(row)).split(row) for rank, row in enumerate(counts)]
        arrived = collectives.all_to_all(torch.cat(parts[me]), counts[me], [row[me] for row in counts], everyone)
        assert_equal(arrived, torch.cat([part[me] for part in parts]))
        peers = [rank for rank in everyone if rank != me]
        receives = {peer: torch.empty(counts[peer][me], dtype=dtype) for peer in peers}
        p2p.send_and_receive({peer: parts[me][peer] for peer in peers}, receives)
        for peer in peers:
            assert_equal(receives[peer], parts[peer][me])
    nothing = torch.empty(0, dtype=dtype)
    assert_equal(collectives.all_gather(nothing, everyone), nothing)
    assert_equal(collectives.reduce_scatter(nothing, everyone), nothing)
    assert_equal(background.start_sum(nothing, everyone)(), nothing)


@on_mesh((3,))
def test_a_ring_of_sends_larger_than_any_buffer_of_the_transport(mesh):
    me, count = sw.rank(), 2**22
    arrived = torch.empty(count)
    p2p.send_and_receive({(me + 1) % 3: torch.full((count,), float(me))}, {(me - 1) % 3: arrived})
    assert (arrived == (me - 1) % 3).all()


@on_mesh((2,))
def test_a_transfer_of_another_size_is_refused_by_both_ends(mesh):
    """gloo would leave the rest of a longer buffer as it was, and abort on a shorter one."""
    arrived = torch.zeros(4)
    with pytest.raises(RuntimeError, match="(?s)12 bytes.*16 bytes"):
        p2p.send_and_receive(*(({1: torch.ones(3)}, {}) if sw.rank() == 0 else ({}, {0: arrived})))
    assert not arrived.any()


@on_mesh((2,))
def test_mail_that_crosses_arrives_in_order(mesh, device):
    me, count = sw.rank(), 2**20
    open_lanes([1 - me])
    mailbox = Mailbox([1 - me])
    if mailbox.sends_block:
        pytest.skip("where sends block, the two ends take turns")
    for serial in range(4):
        mailbox.send(1 - me, Label(0, serial, 0), torch.full((count,), 10.0 * me + serial))
    for serial in range(3):  # the last one stays unread
        arrived = mailbox.receive(1 - me, Label(0, serial, 0), [count], torch.float32, device)
        assert (arrived == 10 * (1 - me) + serial).all()
    mailbox.close()
    assert not any(mailbox.in_flight.values())


@on_mesh((3,))
def test_groups_need_only_their_members_and_leave_torchs_own_alone(mesh):
    for members in ((1, 0), (2, 0)):
        if sw.rank() in members:
            group = world.current.backend.group(members, "a test")
            assert dist.get_process_group_ranks(group) == list(members)
            assert dist.get_rank(group) == members.index(sw.rank())
    group, one = dist.new_group([0, 2]), torch.ones(1)
    if sw.rank() != 1:
        dist.all_reduce(one, group=group)
        assert one.item() == 2
        dist.destroy_process_group(group)
