"""A few numbers by which ranks tell whether they hold the same tensor, give or take rounding."""

from __future__ import annotations

from typing import NamedTuple

import numpy
import torch
import xxhash
from torch import Tensor

from shardwise import _internals
from shardwise._checkpoint import files
from shardwise._comm import collectives


class Fingerprint(NamedTuple):
    form: str  # the shape and dtype
    digest: int
    # For floats: sums under random weights, in units of `length`, and where the values are not finite.
    sums: tuple[float, ...] = ()
    length: float = 0.0
    gaps: int = 0
    epsilon: float = 0.0
    looks_uninitialised: bool = False

    def agrees_with(self, other: Fingerprint, tolerance: float) -> bool:
        """`tolerance` is relative to the tensor's length. GPU kernels need it, as some add in no fixed order."""
        if self.form != other.form or self.digest == other.digest:
            return self.form == other.form
        if self.looks_uninitialised or other.looks_uninitialised:
            return True
        allowed = max(tolerance, 2 * self.epsilon) * max(self.length, other.length)
        pairs = zip(self.sums, other.sums, strict=True)
        is_near = all(abs(mine * self.length - theirs * other.length) <= allowed for mine, theirs in pairs)
        return bool(self.sums) and self.gaps == other.gaps and is_near


def is_readable(tensor: Tensor) -> bool:
    """Whether this is an ordinary dense tensor with values."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or _internals.transforms_are_active():
        return False
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and collectives.has_values(tensor)


def looks_uninitialised(values: Tensor) -> bool:
    """Memory from `empty` tends to hold pointers and counts, which read as subnormal floats."""
    if values.dtype not in (torch.float32, torch.float64):
        return False
    sizes = values.abs()
    return bool(((sizes > 0) & (sizes < torch.finfo(values.dtype).tiny)).any())


def fingerprint(tensor: Tensor, most: int | None = None) -> Fingerprint:
    """With `most`, only about that many elements are read, spread over the tensor."""
    form = f"{list(tensor.shape)} {tensor.dtype}"
    with _internals.without_dispatch_modes():  # a FLOP counter or a selective checkpoint must not see this
        values = tensor.detach()
        if most is not None and values.numel() > most:
            places = numpy.random.default_rng(0).integers(values.numel(), size=most)
            values = values[tuple(map(torch.from_numpy, numpy.unravel_index(places, values.shape)))]
        values = files.on_host(values)
        digest = xxhash.xxh3_64_intdigest(files.bytes_of(values))
        values = torch.view_as_real(values) if values.is_complex() else values
        if not values.is_floating_point() or values.itemsize == 1:
            return Fingerprint(form, digest)
        flat, is_garbage = values.double().numpy().reshape(-1), looks_uninitialised(values)
    is_finite = numpy.isfinite(flat)
    gaps = xxhash.xxh3_64_intdigest(numpy.sign(numpy.nan_to_num(numpy.where(is_finite, 0, flat), nan=1)).tobytes())
    flat = numpy.where(is_finite, flat, 0)
    largest = float(numpy.abs(flat).max(initial=0)) or 1.0
    flat = flat / largest
    length = float(numpy.linalg.norm(flat))
    weights = numpy.random.default_rng(0)
    sums = tuple(float(flat @ weights.uniform(-1, 1, len(flat))) / (length or 1.0) for _ in range(4))
    return Fingerprint(form, digest, sums, length * largest, gaps, torch.finfo(values.dtype).eps, is_garbage)
