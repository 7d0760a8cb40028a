"""Reductions and normalisation over a cut dim: the values that break shortcuts, and the traffic."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from compare import Traffic, assert_same, same_as_one_device
from programs import check, check_error, cut, floats
from ranks import on_mesh

NAN, INF = math.nan, math.inf


def awkward():
    """Ties across ranks, a NaN on the first and on the last rank, and infinities."""
    rows = [[1, 3, 3, 1, 3], [NAN, 0, 7, 2, 1], [4, 9, 0, NAN, NAN], [-INF] * 5, [INF, 2, -INF, 0, INF], [0] * 5]
    return torch.tensor(rows, requires_grad=True)


def extremes(x):
    values = [x.amax(1), x.amin(1, True), x.max(), x.min(), x.max(1), torch.min(x, dim=-1, keepdim=True)]
    return values, x.argmax(), x.argmin(keepdim=True), x.argmax(1), torch.argmin(x, axis=1)


def aminmax(x, **options):
    """It has no derivative in torch 2.11."""
    return (x if torch.__version__ >= "2.12" else x.detach()).aminmax(**options)


@on_mesh((3,), (2, 2))
def test_extremes_keep_ties_and_nans(mesh):
    check(mesh, extremes, awkward(), local=[1])
    ties = torch.tensor([[2.0, 2], [1, 2], [1, 1]], requires_grad=True)
    check(mesh, lambda x: (extremes(x), aminmax(x), aminmax(x, dim=1)), ties, local=[1])
    for program in (torch.max, lambda x: x.amax(1), lambda x: x.min(1), lambda x: x.norm(INF, 1), aminmax):
        check(mesh, program, awkward())


@on_mesh((3,))
def test_extremes_of_other_dtypes(mesh):
    for dtype in (torch.int64, torch.uint8, torch.int16, torch.bfloat16):
        check(mesh, extremes, torch.randint(-3, 0, (4, 2)).to(dtype), local=[1])
    flags = torch.tensor([[True, False], [False, False], [True, True]])
    check(mesh, lambda x: (x.amax(1), x.min(1), x.any(1), x.all(1), x.all(), x.any(()), x.count_nonzero()), flags)


@on_mesh((3,))
@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.logsumexp(1),
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(1),
        lambda x: (x.nanmean(1), x.nansum(1)),
        lambda x: x[[0, 5]].norm(dim=1),
        lambda x: x[[0, 5]].norm(0.5, dim=1),
        lambda x: (x.norm(0, 1), x.norm(1, 1), x.norm(3, 1).detach(), x.norm(-INF, 1)),
        lambda x: (x[[0, 5]].std(1), x.var(1).detach()),
    ],
)
def test_sums_with_awkward_values(mesh, program):
    check(mesh, program, awkward())


@on_mesh((3,), (2, 2))
def test_products_with_zeros(mesh):
    x = torch.tensor([[2.0, 0, 3, 4], [0, 5, 6, 0], [1, 2, 3, -1]], requires_grad=True)
    check(mesh, lambda x: (x.prod(1), x.prod(0, True), x.prod(), x.int().prod(1), x.bool().prod()), x)


@on_mesh((3,))
def test_variance_far_from_zero(mesh):
    for dtype, offset in ((torch.float32, 1e4), (torch.float64, 1e9), (torch.complex64, 1e3j)):
        x = torch.randn(7, 2, dtype=dtype) + offset
        exact = x.to(torch.promote_types(dtype, torch.float64)).var(0)
        torch.testing.assert_close(cut(x, mesh, 0).var(0).full(), exact, rtol=1e-5, atol=0, check_dtype=False)


@on_mesh((3,))
def test_half_precision_accumulates_in_single(mesh):
    x = torch.full((2, 900), 300.0, dtype=torch.float16) + torch.randn(2, 900).half() * 30

    def program(x):
        norms = F.layer_norm(x, (900,)), F.rms_norm(x, (900,)), F.rms_norm(x / 1e4, (900,))
        return x.mean(1), x.var(1), x.norm(dim=1), x.logsumexp(1), x.softmax(1), x.nanmean(0), norms

    check(mesh, program, x, local=[1], rtol=4e-3, atol=2e-3)


@on_mesh((2,))
def test_second_gradients(mesh):
    def program(put):
        x, weight = put(torch.randn(3, 5).double(), None, "x", requires_grad=True), torch.randn(3, 5).double()
        rows = x.var(1) + x.norm(3, 1) + x.logsumexp(1) + x.prod(1) + x.amax(1).square()
        loss = rows.sum() + ((x.softmax(1) + F.layer_norm(x, (5,))) * weight).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_writes_before_backward_fail_as_on_one_device(mesh):
    def fails(op, dim, writes_input):
        x = cut(floats(4, 4), mesh, dim) * 1
        y = op(x)
        (x if writes_input else y).mul_(2)
        try:
            y.sum().backward()
        except RuntimeError:
            return True
        return False

    ops = [torch.max, torch.var, torch.std, torch.norm, torch.prod, lambda x: x.softmax(1), lambda x: x.max(1)[0]]
    for op in [*ops, lambda x: x.logsumexp(1), lambda x: F.layer_norm(x, (4,))]:
        for writes_input in (False, True):
            assert fails(op, 1, writes_input) == fails(op, None, writes_input)


@on_mesh((3,), (2, 2))
def test_comparisons_need_no_gather(mesh):
    def program(a, b):
        return torch.equal(a, a), a.equal(b), a.equal(a[:1]), torch.allclose(a, b), a.allclose(b, atol=2)

    a = torch.zeros(4, 5)
    b = a.clone()
    b[-1, -1] = 1
    check(mesh, program, a, b, local=[1, 1])


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("rows", [2, 7])
def test_norm_layers_over_a_cut_batch_or_cut_positions(mesh, rows):
    def program(put):
        layers = torch.nn.BatchNorm2d(4, momentum=None), torch.nn.InstanceNorm2d(4, track_running_stats=True)
        layers, seen = torch.nn.ModuleList([*layers, torch.nn.GroupNorm(2, 4)]), []
        for specs in (("x", "y"), (None, None, "x", "y")):
            images = (torch.randn(rows, 4, 3, 2) + 3).contiguous(memory_format=torch.channels_last)
            x = put(images, *specs, requires_grad=True)
            results = [layer(x) for layer in layers]
            sum((result * torch.rand(x.shape)).sum() for result in results).backward()
            seen += [results, x.grad, [result.stride() for result in results]]
        return seen, layers.eval()[0](x), [p.grad for p in layers.parameters()], list(layers.buffers())

    same_as_one_device(mesh, program, rtol=1e-4, atol=1e-4)


@on_mesh((2,))
def test_batch_norm_all_reduces_once_each_way(mesh):
    x = cut(floats(5, 3), mesh, 0)
    with Traffic() as traffic:
        result = torch.nn.BatchNorm1d(3, affine=False)(x)
        result.backward(torch.rand(5, 3))
    assert traffic.kinds == ["all_reduce"] * 2


@on_mesh((2,))
def test_lowerings_follow_autocast(mesh, device):
    def program(x):
        with torch.autocast(device.type, torch.bfloat16):
            return x.prod(1), x.softmax(1), F.layer_norm(x, (4,)), x.norm(), x.logsumexp(1)

    check(mesh, program, torch.randn(2, 4).bfloat16(), rtol=2e-2, atol=2e-2)


@on_mesh((2,))
def test_bad_calls_whose_blocks_would_fit(mesh):
    check_error(mesh, torch.mm, floats(4, 4), floats(2, 4))
    check_error(mesh, torch.addmm, floats(2, 2), floats(4, 4), floats(4, 4))
    check_error(mesh, lambda a, b: torch.einsum("ij,jk", a, b), floats(4, 4), floats(2, 4))
    check_error(mesh, lambda a: torch.einsum("ii", a), floats(1, 2))
    check_error(mesh, F.prelu, floats(2, 4), floats(2))
    check_error(mesh, lambda x, w: F.layer_norm(x, (4,), w), floats(2, 4), floats(1))
    check_error(mesh, lambda x: F.layer_norm(x, (2,)), floats(2, 4))
    check_error(mesh, lambda x, w: F.batch_norm(x, None, None, w, training=True), floats(4, 4), floats(2))
    for program in (torch.var, torch.linalg.vector_norm, lambda x: x.softmax(0), lambda x: x.amax(2)):
        check_error(mesh, program, torch.arange(4).view(2, 2))
    if sw.device().type == "cpu":  # a GPU divides integers by zero without a word
        check_error(mesh, lambda x: 7 // x, torch.arange(4).view(2, 2))
    check_error(mesh, torch.linalg.cholesky, torch.stack([torch.eye(2), -torch.eye(2)]))


@on_mesh((2,))
def test_a_rank_with_an_empty_block_raises_too(mesh):
    check_error(mesh, lambda x: x.softmax(1), torch.ones(1, 2, dtype=torch.int64))
    check_error(mesh, lambda x: x.amax(1), torch.ones(1, 2, dtype=torch.complex64))
    check_error(mesh, torch.bmm, torch.ones(1, 2, 2), torch.ones(1, 2, 2).double())


@on_mesh((2,))
def test_blocks_that_look_like_vectors_are_solved_as_matrices(mesh):
    check(mesh, torch.linalg.solve, floats(4, 2, 2), floats(2, 2), local=[0, None], rtol=1e-3, atol=1e-3)


@on_mesh((2,))
def test_sorting_a_cut_dim_moves_the_cut(mesh):
    x = torch.randn(4, 6)
    result = cut(x, mesh, 1).sort()
    assert result.values.placements == (sw.Shard(0),)
    assert_same(list(result), list(x.sort()))


@on_mesh((3,))
@pytest.mark.parametrize("ord", [2, 1, 3, 1.5, 0.5, 0, INF, -INF])
def test_gradients_of_norms_treat_infinities_as_one_device_does(mesh, ord):
    check(mesh, lambda x: torch.linalg.vector_norm(x, ord, 1), awkward())
    check(mesh, lambda x: x.norm(ord), torch.tensor([1, 2, INF, 3, 0], requires_grad=True))


@on_mesh((3,))
@pytest.mark.parametrize("name", ["logsumexp", "std", "prod", "mean", "nanmean", "nansum", "softmax", "log_softmax"])
def test_so_do_those_of_other_reductions(mesh, name):
    one_infinity = torch.tensor([[1, 2, INF, 3, 0], [1, 2, -INF, 3, 4]])
    check(mesh, lambda x: getattr(torch, name)(x, 1), torch.cat([awkward().detach(), one_infinity]).requires_grad_())


@on_mesh((2,))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("odd", [[INF], [-INF], [INF, INF], [INF, -INF], [NAN]], ids=str)
def test_the_gradient_of_a_spread_with_an_infinity(mesh, dtype, odd):
    def program(put):
        data, found = torch.randn(6, 3, dtype=dtype), []
        data[[1, 4][: len(odd)], 1] = torch.tensor(odd, dtype=dtype)
        for spread in (torch.var, torch.std, lambda x: x.var(0), lambda x: torch.var_mean(x, 0)[0]):
            result = spread(x := put(data, "x", requires_grad=True))
            found += [result, *torch.autograd.grad(result.sum(), x)]
        return found

    same_as_one_device(mesh, program)
