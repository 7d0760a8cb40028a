"""Samples of a tensor's elements, by which ranks tell whether they hold the same one, give or take rounding."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
import torch
import xxhash
from torch import Tensor

from shardwise import _internals

# A tensor up to the first size is read in full. Of a larger one, as many elements as the second.
OF_AN_OPERAND, OF_A_WEIGHT = (4096, 1024), (1024, 256)
ON_A_GPU = -1  # in place of a digest; no hash has this value
_MOST_INTEGERS = 2**16  # one token is enough to change a batch
_TOLERANCE = 1e-4
_NOISE = 1e-3  # what is zero but for rounding has no digit in common, so smaller values count as this large
_READABLE = (Tensor, torch.nn.Parameter)
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}
_WORDS = {size: numpy.dtype(f"V{size}" if size > 8 else f"u{size}") for size in (1, 2, 4, 8, 16)}
# Reading memory by its address runs no op, so it is quick, and no dispatch mode or FLOP counter sees it.
memory_at: Callable[[int], Any] = (ctypes.c_char * 2**46).from_address


class Sample:
    """`data` holds the elements' bytes. For a GPU's tensor they are first a tensor there, and `fetch` brings them."""

    __slots__ = ("__weakref__", "data", "digest", "dtype", "shape")

    def __init__(self, data: bytes | Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.data, self.dtype, self.shape = data, dtype, shape
        self.digest = xxhash.xxh3_64_intdigest(data) if type(data) is bytes else ON_A_GPU

    def values(self) -> Tensor:
        found = torch.frombuffer(bytearray(self.data), dtype=self.dtype)
        return torch.view_as_real(found) if found.is_complex() else found

    def is_close_to(self, other: Sample, scale: float = 0.0, tolerance: float = _TOLERANCE) -> bool:
        """Relative to the largest element, or to `scale` if that is larger."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        mine, theirs = self.values(), other.values()
        if not mine.is_floating_point():
            return self.digest == other.digest
        if looks_uninitialised(mine) or looks_uninitialised(theirs):
            return True
        allowed = max(tolerance, 4 * torch.finfo(mine.dtype).eps) * max(self.largest(), scale, _NOISE)
        return bool(torch.isclose(mine.double(), theirs.double(), 0, allowed, equal_nan=True).all())

    def largest(self) -> float:
        """Leaves out infinities, and the dtype's own extremes, with which masks stand in for them."""
        values = self.values()
        sizes = values.double().abs()
        limit = torch.finfo(values.dtype).max / 2 if values.is_floating_point() else torch.inf
        return float(torch.where(sizes < limit, sizes, 0).max())


_views: weakref.WeakSet[Sample] = weakref.WeakSet()  # those whose data is still a part of a weight on a GPU


def looks_uninitialised(values: Tensor) -> bool:
    """Memory from `empty` tends to hold pointers and counts, which read as subnormal floats."""
    if values.dtype not in (torch.float32, torch.float64):
        return False
    sizes = values.abs()
    return bool(((sizes > 0) & (sizes < torch.finfo(values.dtype).tiny)).any())


def _has_own_memory(tensor: Tensor) -> bool:
    """For a subclass. One that only labels a tensor has, unlike a wrapper or a lazy parameter."""
    is_a_label = isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_a_label and not torch.nn.parameter.is_lazy(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether this is an ordinary dense tensor with values."""
    if type(tensor) not in _READABLE and not _has_own_memory(tensor):
        return False
    if tensor.layout is not torch.strided or _internals.transforms_are_active():
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def dense_parts(tensor: Tensor) -> Sequence[Tensor]:
    """A sparse tensor's indices and values. Any other is its own one part."""
    if tensor.layout is torch.strided or tensor.layout not in _PARTS:
        return (tensor,)
    with _internals.below_dispatch_modes():
        return [getattr(tensor.detach(), part)() for part in _PARTS[tensor.layout]]


def take(tensor: Tensor, sizes: tuple[int, int] = OF_AN_OPERAND) -> Sample | None:
    """None for a tensor without ordinary values."""
    return read(tensor, sizes) if is_readable(tensor) else None


def read(tensor: Tensor, sizes: tuple[int, int] = OF_AN_OPERAND) -> Sample | None:
    """For a tensor that is readable, or on `meta`."""
    if not (count := tensor.numel()) or not (address := tensor.data_ptr()):
        return None
    dtype = tensor.dtype
    is_small = count <= sizes[0] or (count <= _MOST_INTEGERS and dtype is torch.long)
    step = 1 if is_small else count // sizes[1] | 1  # odd, so that it does not keep to a few columns
    if not tensor.is_cpu:
        sample = Sample(_picked(tensor, step, is_weight=sizes is OF_A_WEIGHT), dtype, tensor.shape)
        if sizes is OF_A_WEIGHT:
            _views.add(sample)
        return sample
    width = dtype.itemsize
    if not tensor.is_contiguous():
        strides = [stride * width for stride in tensor.stride()]
        array = numpy.ndarray(tensor.shape, _WORDS[width], memory_at(address), 0, strides)
        return Sample((array if step == 1 else array.flat[::step]).tobytes(), dtype, tensor.shape)
    if step == 1:
        return Sample(memory_at(address)[: count * width], dtype, tensor.shape)
    data = numpy.ndarray(-(-count // step), _WORDS[width], memory_at(address), 0, step * width).tobytes()
    return Sample(data, dtype, tensor.shape)


def _picked(tensor: Tensor, step: int, is_weight: bool) -> Tensor:
    """A weight stays, so its elements are only viewed, and one kernel later copies those of many."""
    with _internals.below_dispatch_modes():
        values = tensor.detach()
        if step > 1 and not values.is_contiguous():
            return values.take(torch.arange(0, values.numel(), step, device=values.device))
        picked = values.flatten()[::step]
        return picked if is_weight else picked.clone(memory_format=torch.contiguous_format)


def _by_kind(samples: Iterable[Sample | None]) -> list[tuple[list[Sample], Tensor]]:
    """Those on a GPU, by dtype and device, each kind with a copy of its elements end to end."""
    kinds: dict[object, list[Any]] = {}
    for sample in samples:
        if sample is not None and not isinstance(sample.data, bytes):
            kinds.setdefault((sample.dtype, sample.data.device), []).append(sample)
    with _internals.below_dispatch_modes():
        return [(alike, torch.cat([sample.data for sample in alike])) for alike in kinds.values()]


def copy_views() -> None:
    """Before weights or gradients change, or are freed. Under ZeRO the replicas differ in the middle of a step."""
    if not (samples := list(_views)):
        return
    _views.clear()
    for alike, copies in _by_kind(samples):
        for sample, copy in zip(alike, copies.split([len(sample.data) for sample in alike])):
            sample.data = copy


def fold(tensor: Tensor) -> Sample | None:
    """Sums that take in every element, for a weight."""
    width = OF_A_WEIGHT[1]
    if not is_readable(tensor) or tensor.numel() <= OF_A_WEIGHT[0] or not tensor.is_floating_point():
        return take(tensor, OF_A_WEIGHT)
    with _internals.below_dispatch_modes():
        flat = tensor.detach().flatten()
        rest = len(flat) % width
        return take(torch.cat([flat[rest:].view(-1, width).sum(0), flat[:rest]]))


def fetch(samples: Sequence[Sample]) -> Callable[[], list[Sample]]:
    """Start to copy samples off the GPU. The result waits for them, so it is for another thread."""
    with _internals.below_dispatch_modes():
        arriving = [(alike, copies.to("cpu", non_blocking=True)) for alike, copies in _by_kind(samples)]
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> list[Sample]:
        copied.synchronize()
        found = {}
        for alike, values in arriving:
            for sample, part in zip(alike, values.split([len(sample.data) for sample in alike])):
                found[id(sample)] = Sample(memory_at(part.data_ptr())[: part.nbytes], sample.dtype, sample.shape)
        return [found[id(sample)] for sample in samples]

    return wait
