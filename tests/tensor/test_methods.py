"""Tensor methods, and what bypasses dispatch."""

import copy
import gc
import io
import subprocess
import sys
import time
import weakref

import numpy
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn

import shardwise as sw
from compare import Traffic, assert_same, putter, same_as_one_device
from ranks import on_cpu, on_mesh
from shardwise._tensor import values

everywhere = on_mesh((3,), (2, 2))


@everywhere
@pytest.mark.parametrize("rows", [1, 2, 4, 8])
def test_strides_are_one_devices_on_every_rank(mesh, rows):
    def program(put):
        x = put(torch.randn(3, rows, 4, 2), None, "x", "y")
        last = x.contiguous(memory_format=torch.channels_last)
        tensors = [x, x.mT, x.mT * 2, x.mT.contiguous(), x[1:, :, ::2], last, last.exp(), last.double(), last.clone()]
        tensors += [x.to(memory_format=torch.channels_last), x.mT.reshape(3, -1), x[:, :1].expand(3, 5, 4, 2)]
        return [
            [
                [step for step, size in zip(t.stride(), t.shape) if size > 1],
                [t.storage_offset(), t.is_contiguous(), t.is_contiguous(memory_format=torch.channels_last)],
                [t.contiguous() is t, t],
            ]
            for t in tensors
        ]

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_queries_never_communicate(mesh):
    x = putter(mesh)(torch.randn(4, 6), None, "x")
    pending = x @ x.t()
    with Traffic() as traffic:
        assert (x.get_strides(), x.stride(), x.stride(0), x.size(-1), len(x)) == ((3, 1), (6, 1), 6, 6, 4)
        assert (torch.numel(x), x.nbytes, x.element_size(), x.dim_order()) == (24, 96, 4, (0, 1))
        assert torch.is_floating_point(pending) and not torch.is_complex(x) and not x.is_same_size(pending)
        assert torch.result_type(x, 1) == torch.float32 and x.type().endswith("FloatTensor")
        assert type(torch.ones(24).view_as(x)) is type(torch.ones(1).type_as(x)) is torch.Tensor
        assert x.new_zeros(4, 6).placements == x.placements and x.new_ones(2).tolist() == [1, 1]
        assert "+x" in repr(pending) and x.to(x) is x.float() is x
    assert not traffic.kinds


@everywhere
def test_python_values(mesh):
    def program(put):
        x, one = put(torch.randn(4, 3), "x", "y"), put(torch.tensor([3]), "x")
        scalars = [x[2, 1].item(), float(x[3, 0]), int(one), bool(one), "abcd"[one], f"{x[0, 0]:.3f}", f"{one[0]}"]
        arrays = [torch.tensor(array.tolist()) for array in (x.cpu().numpy(), numpy.asarray(x.cpu(), dtype="f8"))]
        return [
            x.tolist(),
            scalars,
            arrays,
            list(x),
            list(reversed(x)),
            3 in one,
            torch.zeros(one),
            torch.tensor([x.sum(), x[0, 0]]),
        ]

    same_as_one_device(mesh, program)
    x = putter(mesh)(torch.randn(4, 3), "x").cpu()
    with pytest.raises(RuntimeError, match="12 elements"):
        x.item()
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(x)
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1
    with pytest.raises(RuntimeError, match="detach"):
        x.requires_grad_().numpy()


@everywhere
def test_data_and_grad_take_either_kind(mesh):
    def program(put):
        p, plain = nn.Parameter(put(torch.randn(4, 3), "x", "y")), nn.Parameter(torch.randn(4, 3))
        before, layout, seen = p.detach()[3], getattr(p, "placements", None), []
        for value in (p.data * 2, torch.randn(4, 3), put(torch.randn(4, 3), "y", "x")):
            p.data, p.grad, plain.data, plain.grad = value, value * 2, value * 3, value * 4
            (p * plain).sum().backward()
            seen += [p.clone(), p.grad.clone(), plain.clone(), plain.grad.clone()]
        assert getattr(p, "placements", None) == layout == getattr(p.grad, "placements", None)
        p.grad = None
        p.data = put(torch.ones(2, dtype=torch.float64), "x")
        return [seen, before, p, p.grad, type(plain.grad), torch.empty_like(p).shape]

    same_as_one_device(mesh, program)


@everywhere
def test_modules_convert_copy_save_and_load(mesh):
    def program(put):
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        plain_state = copy.deepcopy(net.state_dict())
        net[0].weight = net[1].weight = weight = nn.Parameter(put(torch.randn(4, 4), "x", "y"))
        x = torch.randn(2, 4).double()
        net(x.float()).sum().backward()
        twin, file = copy.deepcopy(net.double()), io.BytesIO()
        assert net[1].weight is weight and twin[0].weight is twin[1].weight and isinstance(twin[0].weight, nn.Parameter)
        torch.save(net.state_dict(), file)
        net.load_state_dict(plain_state)
        outs = [net(x), twin(x), weight.grad.dtype, weight.grad.float()]
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert type(saved["0.weight"]) is torch.Tensor
        ordinary = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
        ordinary.load_state_dict(twin.state_dict())
        net.load_state_dict(saved)
        return [outs, ordinary(x), net(x)]

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_saving_on_one_rank_alone_raises(mesh, monkeypatch):
    x = putter(mesh)(torch.arange(4.0), "x")
    if sw.rank() == 0:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="torch.save on every rank"):
            patch.setattr(values, "_SECONDS_TO_MEET", 0.1)
            torch.save(x, io.BytesIO())
    sw.barrier()
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == [0, 1, 2, 3]


@everywhere
def test_shared_buffers(mesh):
    put, data = putter(mesh), torch.randn(4, 3)
    x, other = put(data, "x", "y"), put(torch.zeros(4, 3), None, "x")
    assert not x.is_shared_buffer_with(other) and x.is_shared_buffer_with(x[3])
    x.share_buffer_to(other)
    row = x[3]
    other.mul_(2)
    assert x.is_shared_buffer_with(other) and other.placements == x.placements
    assert_same([x, row], [2 * data, 2 * data[3]])
    for unfit in (put(torch.zeros(3)), torch.zeros(4, 3)):
        with pytest.raises(ValueError, match="share"):
            x.share_buffer_to(unfit)


@on_mesh((2,))
def test_uva(mesh):
    with pytest.raises(RuntimeError, match="on meta"):
        sw.shard_tensor(torch.ones(5), mesh, ["x"], device="meta").uva()
    x = sw.shard_tensor(torch.arange(5.0), mesh, ["x"], device="cpu")
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="CUDA"):
            x.uva()
        return
    assert x.pin_memory().is_pinned() and x.cuda().is_cuda
    if not torch.version.cuda:
        pytest.skip("the stand-in has no driver that could map host memory")
    host = x.local().detach()
    x.uva(torch.cuda.current_device())
    host.mul_(2)
    assert x.is_cuda and host.is_pinned() and x.placements == (sw.Shard(0),) and (x + 1).tolist() == [1, 3, 5, 7, 9]
    del x
    assert not host.is_pinned()


@everywhere
def test_changing_metadata_and_out(mesh):
    def program(put):
        x, leaf = put(torch.randn(4, 3), "x", "y"), put(torch.randn(4, 3), "x", requires_grad=True)
        row, hidden = x[3], leaf * 2
        x.t_().unsqueeze_(0).mul_(2)
        (hidden.t_() * x).sum().backward()
        outs = [
            put(torch.empty(0)),
            torch.empty(0),
            put(torch.empty(1, 3, 4), None, "y", "x"),
            put(torch.empty(1, 3, 4)),
        ]
        same = [torch.add(x, 1, out=out) is out for out in outs]
        return [x, row, leaf.grad, outs, same, torch.eye(3, out=put(torch.empty(3, 3), "x"))]

    same_as_one_device(mesh, program)


@everywhere
def test_inference_mode(mesh):
    def program(put):
        outer = put(torch.randn(4, 5), "x", "y")
        with torch.inference_mode():
            x = outer * 2
            pending, row, first = x.t() @ x, x[3], x.cumsum(0)
            row.zero_()
            outer[2].add_(1)
            x.mul_(3)
            second = x.cumsum(0)
        return [pending + 1, first, second, row, outer]

    same_as_one_device(mesh, program)


@on_cpu((2,))  # the stand-in has no sparse tensors
def test_a_bypass_is_right_or_says_why_not(mesh):
    data = torch.randn(4, 3)
    x, tracked = putter(mesh)(data, "x"), putter(mesh)(data, "x", requires_grad=True)
    scripted = torch.jit.CompilationUnit("def f(x):\n  return (x * 2).t().add_(1).sum(1)\n").f
    assert_same([scripted(x), torch.as_tensor(x, dtype=torch.float64)], [scripted(data), data.double()])
    assert_same(torch.sparse.mm(data.t().to_sparse(), x), data.t() @ data)
    assert_same(torch.autograd.grad(scripted(tracked).sum(), tracked), [torch.full((4, 3), 2.0)])
    assert_same(x.to_sparse().to_dense(), data)

    def with_tangent():
        with forward_ad.dual_level():
            return forward_ad.make_dual(data, data) * x

    def dual():
        with forward_ad.dual_level():
            return forward_ad.make_dual(x, data)

    for action, words in [
        (lambda: torch.as_tensor(tracked, dtype=torch.float64), "below autograd"),
        (x.data_ptr, "x.local"),
        (x.untyped_storage, "x.local"),
        (lambda: torch.from_dlpack(x), "x.local"),
        (lambda: torch.utils.dlpack.to_dlpack(x), "x.local"),
        (lambda: x[1:].as_strided((2,), (1,), 0), "clone"),
        (lambda: torch.func.grad(lambda t: (t * x).sum())(data), "torch.func"),
        (lambda: torch.vmap(lambda row: (row * x).sum())(data), "torch.func"),
        (with_tangent, "Forward-mode"),
        (dual, "Forward-mode"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            action()


@on_mesh((2,))
def test_methods_called_through_the_base_class(mesh):
    def program(put):
        x, seen = torch.Tensor.requires_grad_(put(torch.randn(4), "x")), []
        hidden = x * x
        torch.Tensor.retain_grad(hidden)
        torch.Tensor.register_hook(x, seen.append)
        torch.Tensor.backward(hidden, torch.ones(4))
        return [seen, hidden.grad, torch.Tensor.tolist(x)]

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_transforms_of_a_dist_tensor(mesh):
    data = torch.randn(4, 3)
    x = putter(mesh)(data, "x")
    for transform in (torch.vmap(lambda row: row.cumsum(0)), torch.func.grad(lambda t: t.sin().sum().square())):
        assert_same(transform(x), transform(data))


@on_mesh((2,))
def test_variable_sets_the_flag(mesh):
    def program(put):
        x = torch.autograd.Variable(put(torch.randn(4), "x"), requires_grad=True)
        x.square().sum().backward()
        return x.grad, x.is_leaf, torch.autograd.Variable(data=x).requires_grad

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_torch_distributed_refuses_a_dist_tensor(mesh):
    x, dist = putter(mesh)(torch.ones(4), "x"), torch.distributed
    for call in (
        lambda: dist.all_reduce(x),
        lambda: dist.broadcast(x.sum(), 0),
        lambda: dist.all_gather([torch.zeros(4), torch.zeros(4)], x),
        lambda: dist.send(x, 1 - sw.rank()),
        lambda: dist.group.WORLD.allreduce([x]),
        lambda: torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name),
    ):
        with pytest.raises(TypeError, match=r"x\.full\(\).*x\.local\(\)"):
            call()


@on_mesh((2,))
def test_a_write_frees_the_gathered_copy(mesh):
    x = putter(mesh)(torch.randn(4, 4), "x")
    torch.linalg.qr(x)
    (copy,) = [weakref.ref(gathered.untyped_storage()) for gathered in x._resharded[1].values()]
    x[:, 0].mul_(2)
    assert copy() is None


def test_the_import_leaves_plain_attributes_native():
    check = "import torch, shardwise; assert not {'__setattr__', 'grad', 'data'} & vars(torch.Tensor).keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


@on_mesh((2,))
def test_tensors_die_without_the_garbage_collector(mesh):
    x = putter(mesh)(torch.randn(4, 4), "x", requires_grad=True)
    tensors = [x.t() @ x, x[3], x * 2]
    tensors.append(tensors[-1] @ tensors[-1])
    storages = [weakref.ref(tensor._local.untyped_storage()) for tensor in tensors]
    deadline = time.monotonic() + 30
    gc.disable()
    try:
        del tensors
        # gloo's worker thread lets go of a buffer only after it has reported the collective as done.
        while any(storage() is not None for storage in storages) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()


@on_mesh((2,))
def test_a_plain_left_operand_decides_the_strides_as_on_one_device(mesh):
    plain, x = torch.randn(4, 6), torch.randn(6, 4)
    turned = sw.shard_tensor(x, mesh, ["x", None]).t()
    for combine in (lambda t: plain * t, lambda t: plain + t, lambda t: t * plain, lambda t: 2 * t, lambda t: 2 + t):
        assert combine(turned).stride() == combine(x.t()).stride()
        assert_same(combine(turned), combine(x.t()))
