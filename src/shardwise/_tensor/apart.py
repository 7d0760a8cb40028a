"""Calls whose operands lie on different meshes. They are refused, except between the stages of a pipeline."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._tensor import convert, meshes, staging
from shardwise._tensor.call import Call
from shardwise._tensor.dist_tensor import DistTensor


def run_apart(call: Call) -> Any:
    operands = None if staging.current is None else staging.current.gathered(call)
    operands = operands or _with_scalars_shared(call)
    if operands is None:
        meshes.common_grid(call)  # raises, and names the two operands
    args, kwargs = call.with_tensors(operands or ())
    return dispatch.run_op(call.op, args, kwargs, skip_handler=True)


def _with_scalars_shared(call: Call) -> list[Tensor] | None:
    """Scalars of different stages meet on the pipeline's whole mesh, as the norms of gradients must for clipping."""
    scalars: dict[tuple[Grid, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(call.tensors):
        if isinstance(tensor, DistTensor) and not tensor.ndim and tensor._spec.layout.grid in staging.parents:
            scalars.setdefault((tensor._spec.layout.grid, tensor.dtype), []).append(position)
    wholes = set.intersection(*(staging.parents[grid] for grid, _ in scalars)) if scalars else set()
    moved = {position for positions in scalars.values() for position in positions}
    if not wholes or not moved.isdisjoint(call.written_positions()):
        return None
    operands, whole = list(call.tensors), min(wholes, key=lambda grid: (grid.ranks, grid.shape, grid.names))
    for positions in scalars.values():
        together = torch.stack([operands[position] for position in positions])
        for position, scalar in zip(positions, convert.resharded(together, Layout(whole, together.shape)), strict=True):
            operands[position] = scalar
    return operands


from shardwise._tensor import dispatch  # noqa: E402 (the call is dispatched again)
