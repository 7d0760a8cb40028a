"""Tensors in a form that gloo and NCCL both take, and treat as torch would."""

from __future__ import annotations

import torch
from torch import Tensor

# gloo refuses the others, apart from bool, which it sums as bytes. NCCL refuses int16, and float8 on older GPUs.
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NATIVE = {*_FLOATS, torch.uint8, torch.int8, torch.int32, torch.long}


def packed(tensor: Tensor) -> Tensor:
    """The values, contiguous. `conj()` and its relatives only set a flag, which the memory does not hold."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def bytes_of(dense: Tensor) -> Tensor:
    """The same memory, flat."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def movable(flat: Tensor) -> Tensor:
    """The same memory, in a dtype that every backend can move."""
    return flat if flat.dtype in _NATIVE else bytes_of(flat)


def reducible(tensor: Tensor, op: str) -> Tensor:
    """What the backend is to reduce, for `restored` to turn into the result. It is contiguous, and may be a copy."""
    if op == "sum" and tensor.dtype in _NATIVE:
        return tensor if tensor.is_contiguous() and not tensor.is_neg() else packed(tensor)
    if tensor.is_complex():
        if op in ("max", "min"):
            raise ValueError(f"complex numbers have no {op}; reduce their real parts or their magnitudes")
        return torch.view_as_real(packed(tensor))
    if not tensor.is_floating_point():
        return packed(tensor if tensor.dtype in _NATIVE else tensor.long())
    # In 16 bits, the sum behind an average can overflow.
    wide = packed(tensor if tensor.dtype is torch.float64 else tensor.float())
    if op in ("sum", "avg"):
        return wide
    # The backends' max and min drop a NaN or keep it, by the order of the ranks. So they compare integers that are
    # ordered like the floats. The two extreme integers are the bits of NaNs.
    keys = _flip_negatives(wide.view(torch.long if wide.dtype is torch.float64 else torch.int32))
    bounds = torch.iinfo(keys.dtype)
    return keys.masked_fill_(wide.isnan(), bounds.max if op == "max" else bounds.min)


def restored(reduced: Tensor, dtype: torch.dtype, op: str, count: int) -> Tensor:
    """`count` is the number of ranks."""
    if op == "avg":
        reduced.div_(count)
    elif op != "sum" and dtype.is_floating_point:
        reduced = _flip_negatives(reduced).view(torch.float64 if dtype is torch.float64 else torch.float32)
    return torch.view_as_complex(reduced) if dtype.is_complex else reduced.to(dtype)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Its own inverse. A float's bits grow with its magnitude, whatever its sign."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
