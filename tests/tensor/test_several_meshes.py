import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from compare import Traffic, assert_same, putter, same_as_one_device
from ranks import on_mesh
from shardwise._dispatch import dispatch


@on_mesh((2, 2))
def test_operands_on_different_meshes_are_refused(mesh):
    a, b = (sw.shard_tensor(torch.ones(4), part, ["y"]) for part in mesh)
    with pytest.raises(ValueError, match="item 1 of argument 0.*ranks 2, 3.*item 0 of argument 0.*ranks 0, 1.*reshard"):
        torch.cat([a, b])
    with pytest.raises(ValueError, match="argument other.*reshard"):
        torch.add(a, other=sw.shard_tensor(torch.ones(4), mesh, ["x"]))


@on_mesh((2, 2))
def test_reshard_between_any_two_meshes(mesh):
    data, weights = torch.randn(5, 3), torch.randn(5, 3)
    three = sw.ProcessMesh([3, 0, 2], dim_names=["t"])
    places = [
        (mesh, ["y", "x"]),
        (mesh[0], [None, "y"]),
        (mesh[1], [sw.Partial()]),
        (three, [None, None]),
        (three, ["t", None]),
        (mesh[0][1], [None, None]),
    ]
    for source, target in itertools.product(places, repeat=2):
        x = sw.shard_tensor(data, *source, requires_grad=True)
        moved = sw.reshard(x, *target)
        assert moved.process_mesh == target[0] and x.process_mesh == source[0]
        (moved * weights).sum().backward()
        assert_same([moved, x.grad], [data, weights])


@on_mesh((2, 2))
def test_a_tensor_on_the_parent_mesh_joins_a_sub_mesh(mesh):
    data = torch.randn(4, 3)
    shared = sw.shard_tensor(data, mesh, ["y", None], requires_grad=True)
    for factor, stage in zip((2.0, 3.0), mesh):
        with Traffic() as traffic:
            out = shared * sw.shard_tensor(torch.full((4, 3), factor), stage, ["y", None])
        assert out.process_mesh == stage and not traffic.kinds
        out.sum().backward()
    assert torch.equal(shared.grad.local(), torch.full((2, 3), 5.0))


@on_mesh((2, 2))
def test_non_members_follow_shapes_draws_writes_and_autocast(mesh):
    def program(put):
        x, gain = put(torch.randn(6, 4), "y", requires_grad=True), torch.randn(4, requires_grad=True)
        picked = (x * gain)[x > 0]
        with torch.autocast(x.device.type, torch.bfloat16):
            low = F.linear(x.round(), torch.ones(2, 4))
        total = torch.zeros(4)
        total += (x * gain).sum(0)
        (picked.square().sum() + F.rrelu(x, training=True).sum() + total.prod() + low.float().sum()).backward()
        return [picked, x.nonzero(), torch.unique(x.round()), low, total, x.grad, gain.grad, torch.rand(3)]

    same_as_one_device(mesh[1], program)


@on_mesh((2, 2))
def test_non_members_follow_a_recomputed_shape_that_changes(mesh):
    def program(put):
        x, gain = put(torch.arange(6.0), "y"), torch.ones(6, requires_grad=True)
        for least in (1, 3):
            picked = checkpoint(lambda t, least=least: t[t > least].square(), x * gain, use_reentrant=False)
            picked.sum().backward()
        return gain.grad

    same_as_one_device(mesh[1], program)


@on_mesh((2, 2))
def test_non_members_have_no_values(mesh):
    x = putter(mesh[1])(torch.ones(4), "y")
    again = sw.from_local(x.local() * 2, mesh[1], ["y"])
    assert again.shape == (4,) and x.device == sw.device() and "[4/y]" in repr(x)
    total = again.sum()
    for read in (total.item, total.full, total.tolist, lambda: bool(total), lambda: f"{total:.1f}"):
        if mesh[1].coordinate is None:
            with pytest.raises(RuntimeError, match="outside.*reshard"):
                read()
        else:
            assert float(read()) in (8, True)


@on_mesh((2, 2))
def test_non_members_raise_the_version_error_for_a_plain_tensor(mesh):
    plain = torch.ones(4)
    out = (putter(mesh[1])(torch.ones(4), "y", requires_grad=True) * plain).sum()
    plain.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


@on_mesh((2,))
def test_non_members_forget_old_shapes(mesh, monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_PLANS", 16)
    for size in range(2, 40):
        putter(sw.ProcessMesh([0], ["x"]))(torch.ones(size, 2), "x").sin().sum(1)
    assert len(torch._subclasses.FakeTensorMode.cache) < 32


@on_mesh((2,))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_non_members_follow_autocast_into_composite_ops(mesh, device, mode):
    def program(x):
        with mode(), torch.autocast(device.type, torch.bfloat16):
            products = [torch.einsum("ab,bc->ac", x, x), torch.inner(x, x), torch.linalg.matrix_power(x, 2), x @ x]
            return [*products, products[-1].square(), products[-1].add_(1)]

    x = torch.randn(4, 4)
    want, got = program(x), program(sw.shard_tensor(x, mesh[0], [None, None]))
    assert [(t.dtype, t.is_inference()) for t in got] == [(t.dtype, t.is_inference()) for t in want]
    with mode():
        assert_same(got, want)
