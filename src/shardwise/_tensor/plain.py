"""`plain.data = x` and `plain.grad = x` never ask `x`, and would leave a tensor with no storage behind them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardwise._tensor import convert, cut_gradients
from shardwise._tensor.dist_tensor import DistTensor

_set = object.__setattr__


def _set_whole(tensor: Tensor, name: str, value: Any) -> None:
    if type(value) is DistTensor and name in ("data", "grad", "_grad"):
        if name != "data" and cut_gradients.keeps_cut(tensor, value):
            return
        value = convert.as_plain(value)
    _set(tensor, name, value)


Tensor.__setattr__ = _set_whole  # type: ignore[method-assign, assignment]
