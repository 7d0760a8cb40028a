"""Calls of ops for the brute-force test: samples from PyTorch's operator database, and our own for what it lacks."""

import contextlib
import inspect
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise import _internals

# Their results are not strided, or come from memory that no op has written.
LEFT_OUT = ("jiterator", "sparse.", "to_sparse", "resize", "empty_permuted", "empty_strided")
# The first has samples of unwritten memory, which differs between ranks. For a dim out of range the
# second trips an internal assertion, where shardwise raises the IndexError of `narrow`.
NO_BAD_CALLS = ("multinomial", "narrow_copy")
DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool)


class Sample(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple
    kwargs: dict

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    @property
    def can_be_cut(self):
        return any(t.numel() > 1 for t in self.tensors) and all(t.layout is torch.strided for t in self.tensors)


def database():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return [op for op in op_db if not op.name.startswith(LEFT_OUT)]


def _sample(name, function, given):
    return Sample(name, function, (given.input, *given.args), given.kwargs)


def samples_of(op, device, count, seed=0, dtypes=DTYPES):
    """Up to `count` calls, most of them with many dims; then one of each other spelling."""
    dtype = next((dtype for dtype in dtypes if dtype in op.supported_dtypes(device.type)), None)
    if dtype is None:
        return []
    tracks = op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    found = [
        _sample(op.full_name, op.op, given) for given in op.sample_inputs(device.type, dtype, requires_grad=tracks)
    ]
    found = [sample for sample in found if sample.can_be_cut]
    random.Random(seed).shuffle(found)
    thickest = sorted(found, key=lambda sample: -sum(size > 2 for size in sample.tensors[0].shape))
    chosen = list({id(sample): sample for pair in zip(thickest, found) for sample in pair}.values())[:count]
    others = [(alias.name, alias.op) for alias in op.aliases] + [(f"{op.full_name}_", op.inplace_variant)]
    return chosen + [chosen[0]._replace(name=name, function=other) for name, other in others if other and chosen]


def every_sample_of(op):
    """With empty and 0-d tensors too."""
    dtype = next((dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")), None)
    return [_sample(op.full_name, op.op, given) for given in (op.sample_inputs("cpu", dtype) if dtype else ())]


class _Calls(TorchFunctionMode):
    def __init__(self):
        self.calls, self._opened = [], None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, kwargs := kwargs or {}))
        if not inspect.isfunction(func) or func is self._opened:
            return func(*args, **kwargs)
        self._opened = func
        with self:
            return _internals.run_body(func, torch.Tensor, args, kwargs)


def calls_in(sample):
    """The torch functions that a sample calls on one device, also inside Python functions, with their arguments."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (sample.args, sample.kwargs))
    with contextlib.suppress(Exception), _Calls() as mode:
        sample.function(*args, **kwargs)
    return mode.calls


def bad_calls_of(op, device):
    found = op.error_inputs(device.type) if op.error_inputs_func and op.name not in NO_BAD_CALLS else ()
    samples = [_sample(op.full_name, op.op, bad.sample_input) for bad in found]
    return [sample for sample in samples if sample.can_be_cut]


def _floats(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def _ints(high, *shape):
    return torch.randint(high, shape)


def _each(names, *args, **kwargs):
    """The same arguments for several ops, by their names in `torch.ops.aten`."""
    return [Sample(name, getattr(torch.ops.aten, name), args, kwargs) for name in names.split()]


def _call(function, *args, **kwargs):
    return [Sample(getattr(function, "__name__", "a program"), function, args, kwargs)]


def _several_at_least_samples():
    for function in (torch.atleast_2d, torch.atleast_3d):
        yield _call(function, _floats(5), _floats(4, 3))


def _recurrent_samples():
    for name, gates in (("rnn_tanh", 1), ("rnn_relu", 1), ("gru", 3), ("lstm", 4)):
        weights = [_floats(2 * gates, 5), _floats(2 * gates, 2)]
        state, states = (
            [_floats(*shape), _floats(*shape)] if gates == 4 else _floats(*shape) for shape in ((4, 2), (2, 4, 2))
        )
        yield _call(getattr(torch, f"{name}_cell"), _floats(4, 5), state, *weights)
        weights += [_floats(2 * gates, 2), _floats(2 * gates, 2)]
        for dropped in (0.0, 0.5):
            yield _call(getattr(torch, name), _floats(3, 4, 5), states, weights, False, 2, dropped, True, False, False)


def _arithmetic_samples():
    x, y, counts = _floats(4, 5), _floats(4, 5), _ints(5, 4, 5) + 1
    scales, zero_points = torch.rand(5) + 0.1, _ints(5, 5).int()
    yield _each("clone _to_copy zero relu silu log_sigmoid log_sigmoid_forward", x)
    yield _each("copy_", x, y) + _each("fill", x, 2.0) + _call(torch.threshold, x, 0.1, 2.0)
    yield _call(lambda x: (7 // x, 7 % x, 7 / x, x.__rdiv__(7), x.cpu(), x.to(torch.float32)), counts)
    if torch.cuda.is_available():
        yield _call(lambda x: (x.cpu().pin_memory(), x.cuda()), x)
    yield _each("fake_quantize_per_tensor_affine", x.float(), 0.1, 2, 0, 9)
    yield _each("fake_quantize_per_channel_affine", x.float(), scales, zero_points, 1, 0, 9)
    yield _each("_softmax _log_softmax", x, 1, False) + _each("_safe_softmax special_softmax special_log_softmax", x, 1)
    yield _each("_weight_norm", x, _floats(4, 1)) + _each("norm", x, 3, [1]) + _each("histc", x.detach(), 4, -1, 1)
    yield _each("median nanmedian", x, 1) + _each("quantile nanquantile", x, 0.3, 1)
    yield _each("fft_fftshift fft_ifftshift", x, [1])
    yield _call(torch.stft, _floats(4, 16), 4, window=torch.rand(4).double(), return_complex=True)
    yield _call(torch.istft, torch.randn(4, 3, 5, dtype=torch.complex64), 4, window=torch.rand(4) + 1)
    yield _call(torch.dist, x, y) + _call(torch.equal, x, x) + _call(torch.allclose, x, y)


def _matrix_samples():
    square, sides = _floats(4, 3, 3), _floats(4, 3, 5)
    factors, pivots = torch.linalg.lu_factor(square.detach())
    yield _each("det slogdet inverse matrix_exp linalg_pinv linalg_matrix_rank", square)
    yield _each("matrix_power", square, -2) + _each("lu_solve", sides, factors, pivots)
    yield _each("orgqr linalg_householder_product", square, _floats(4, 3))
    yield _each("linalg_solve linalg_solve_ex", square, sides) + _each("cross", square, _floats(4, 3, 3), 1)
    yield _call(F.grouped_mm, torch.randn(8, 16), torch.randn(4, 16, 16), offs=torch.tensor([1, 4, 4, 8]).int())


def _normalisation_samples():
    images, channels = _floats(4, 6, 3, 3), [_floats(6), _floats(6)]
    running = [torch.randn(6).double(), torch.rand(6).double()]
    yield _call(torch.group_norm, images, 3, *channels)
    for op in (torch.batch_norm, torch.instance_norm):
        for measures in (False, True):
            yield _call(op, images, *channels, *running, measures, 0.1, 1e-5, False)
    yield _each("native_batch_norm _native_batch_norm_legit", images, *channels, *running, True, 0.1, 1e-5)


def _list_samples():
    tensors = [torch.randn(4, 5), torch.randn(3, 2)]

    def unscaled(tensors):
        found = torch.zeros(())
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.full((), 0.5))
        return found

    yield _call(torch._foreach_norm, tensors) + _call(torch._foreach_max, tensors)
    yield _call(torch._foreach_mul, tensors, tensors) + _call(unscaled, [tensors[0] / 0, tensors[1]])


def _shape_samples():
    x, images = _floats(4, 5), _floats(4, 6, 4, 4)
    yield _each("alias detach numpy_T matrix_H _neg_view", x) + _each("select_copy", x, 0, 1)
    yield _each("slice_copy", x, 1, 1, 4) + _each("split_copy", x, 2) + _each("view_as_complex_copy", torch.randn(4, 2))
    yield _each("view_as_real_copy conj real detach_copy", torch.randn(4, 5, dtype=torch.complex64))
    yield _call(
        lambda x: (x.t().contiguous(), x.split(2), torch.atleast_1d(x, x), x.swapaxes_(0, 1).swapdims_(0, 1)), x
    )
    yield _call(lambda x: x.type_as(torch.ones(1)).type(torch.float64), x)
    yield _call(lambda x: (x.new([1, 2]), x.new_tensor([3]), x.new_empty_strided((2,), (1,)).zero_()), x)
    yield _call(lambda x: x.resize_(5, 4).resize_as_(x.new_ones(20)), x.detach())
    yield _call(lambda x, y: x.__setitem__(slice(1, 3), y), x, _floats(2, 5))
    yield _each("native_channel_shuffle", images.detach(), 2) + _call(F.fold, _floats(4, 8, 4), (3, 3), 2)
    yield _call(F.affine_grid, _floats(4, 2, 3), [4, 1, 3, 3], align_corners=False)
    yield _each("convolution", images, _floats(3, 6, 2, 2), _floats(3), [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    for mode in ("bicubic", "lanczos"):
        yield _call(F.interpolate, images, (3, 3), mode=mode, antialias=True)
    for n in (1, 2, 3):
        signal = _floats(4, 3, *[3] * n)
        yield _each(f"reflection_pad{n}d replication_pad{n}d", signal, [1] * 2 * n)
        yield _each(f"max_pool{n}d max_pool{n}d_with_indices", signal, [2] * n)
        yield _each(f"upsample_nearest{n}d _upsample_nearest_exact{n}d", signal, [5] * n)


def _divided_samples():
    """For the entries that serve a sharded spatial dim, or sharded keys."""
    for n in (1, 2, 3):
        signal, adaptive = _floats(2, 2, *[3] * (n - 1), 6), getattr(F, f"adaptive_avg_pool{n}d")
        yield _call(adaptive, signal, 3) + _call(adaptive, signal, 1)
        yield _call(getattr(F, f"adaptive_max_pool{n}d"), signal, 3)
        yield _call(F.interpolate, signal, scale_factor=2) + _call(F.interpolate, signal, 5, mode="nearest-exact")
    yield _call(F.interpolate, _floats(2, 2, 4, 6), (3, 4), mode="bilinear", antialias=True)
    yield _call(F.conv3d, _floats(2, 2, 3, 3, 6), _floats(2, 2, 2, 2, 3))
    yield _call(torch.cat, [_floats(4, 2), _floats(9, 2)])
    yield _call(torch.sort, _ints(4, 9), stable=True) + _call(torch.argsort, _ints(4, 9), stable=True)
    yield _call(flex_attention, *(torch.randn(3, 3, 4, 16) for _ in range(3)))


def _indexing_samples():
    x, rows = _floats(4, 5), torch.tensor([3, 0, 1])
    yield _each("index", x, [rows]) + _each("index_put", x, [x > 0], _floats())
    yield _call(torch.index_add, _floats(6, 4096), 0, rows, _floats(3, 4096))  # enough bytes to be sent row by row
    yield _call(lambda x, rows, values: x.__setitem__(rows, values), x, rows, _floats(3, 5))
    for reduction in ("mean", "none"):
        yield _call(torch._C._nn.nll_loss, x, _ints(5, 4), None, F._Reduction.get_enum(reduction))


def _random_samples():
    x, chances = _floats(4, 3, 5), torch.rand(4, 5) / 2 + 0.1
    yield _each("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout", x, 0.5, True)
    yield _each("_sample_dirichlet _standard_gamma poisson", chances) + _each("binomial", chances.ceil() * 5, chances)
    yield _call(torch.rand_like, chances) + _call(torch.Tensor.random_, chances, 9)
    yield _call(F.rrelu, x, training=True) + _call(F.rrelu, x)
    for dropped in (0.0, 0.5):
        yield _call(F.scaled_dot_product_attention, *(_floats(3, 3, 4, 2) for _ in range(3)), dropout_p=dropped)
    yield _each("_nested_tensor_from_mask_left_aligned", x.detach(), _ints(2, 4, 3).bool())


def own_samples():
    families = (
        _arithmetic_samples,
        _matrix_samples,
        _normalisation_samples,
        _list_samples,
        _shape_samples,
        _divided_samples,
        _indexing_samples,
        _several_at_least_samples,
        _recurrent_samples,
        _random_samples,
    )
    return [sample for family in families for samples in family() for sample in samples]
