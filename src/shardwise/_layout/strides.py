"""The order of a tensor's dims in memory."""

from __future__ import annotations

from collections.abc import Sequence

Order = tuple[int, ...]  # dims, outermost first


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Dims of size 1 and broadcast dims say nothing about the order, and keep their place."""
    telling = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    by_stride = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return tuple(next(by_stride) if dim in telling else dim for dim in range(len(shape)))


def dense_strides(shape: Sequence[int], order: Order | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int], order: Order | None = None) -> bool:
    """Whether the elements fill their span of memory in `order` (by default, row-major)."""
    wanted = dense_strides(shape, order)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))
