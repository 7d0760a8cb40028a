"""Telling a wrong number from one that was added up in another order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_REPLICA_TOLERANCE = 1e-5
_SENSITIVITY_FACTOR = 8


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def tolerance_for(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """Relative to a tensor's largest value, for an op whose roughest dtype is among these."""
    epsilons = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    tolerance = max((epsilon * (1024 if epsilon < 1e-4 else 4) for epsilon in epsilons), default=0.0)
    # GPUs may multiply float32 with the precision of float16.
    return max(tolerance, 4e-3) if device.type == "cuda" and tolerance > 1e-6 else tolerance


def replica_tolerance(dtype: torch.dtype) -> float:
    """Some GPU kernels add in no fixed order, so replicas need not be equal to the last bit."""
    return max(_REPLICA_TOLERANCE, 2 * torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _ordinary(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask's most negative numbers would hide every difference beside them."""
    return sizes.nan_to_num(0.0, 0.0).masked_fill(sizes > torch.finfo(dtype).max / 16, 0)


def difference(got: Tensor, want: Tensor, tolerance: float, nearby: Sequence[Tensor] = ()) -> str | None:
    """How `got` differs, if it does. `nearby` is what `want` becomes when the inputs change by about `tolerance`."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{list(got.shape)} {got.dtype} against {list(want.shape)} {want.dtype}"
    if not got.numel():
        return None
    if any(other.shape != want.shape for other in nearby):
        return None
    if is_inexact(want):
        exact, found = _wide(want), _wide(got)
        sizes = exact.abs()
        allowed = tolerance * (sizes.nan_to_num(0.0, 0.0) + _ordinary(sizes, want.dtype).max())
        if nearby:
            changes = torch.stack([(_wide(other) - exact).abs() for other in nearby])
            changes = changes.masked_fill(~sizes.isfinite(), 0).nan_to_num(torch.inf, torch.inf).amax(0)
            allowed = allowed + _SENSITIVITY_FACTOR * (changes + _ordinary(changes * (sizes < 1e30), want.dtype).mean())
        is_right = (found == exact) | (found.isnan() & exact.isnan()) | ((found - exact).abs() <= allowed)
        for other in nearby:
            is_right |= _wide(other).isfinite() != exact.isfinite()
    else:
        is_right = got == want
        for other in nearby:
            is_right |= other != want
    if is_right.all():
        return None
    wrong = (~is_right).nonzero()
    first = tuple(wrong[0].tolist())
    where = f" at {list(first)}, and {len(wrong)} of {got.numel()} elements differ" if got.ndim else ""
    return f"{got[first].item():.7g} against {want[first].item():.7g}{where}"
