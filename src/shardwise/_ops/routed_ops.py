"""The ops of an expert layer, on rows that stay where a `Routing` has them.

A sort of sharded integers begins it. Rows are then picked by its order, multiplied by their experts, changed one by
one, and written back. Any other op first brings its operands into their layouts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import collectives, world
from shardwise._dispatch import cross_mesh, reshard_cache
from shardwise._dispatch.planning import spec_of
from shardwise._layout import sharding as sharding_
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, Sharding
from shardwise._ops.experts import ALIGNMENT, dense_product
from shardwise._ops.local_kernels import local_indices
from shardwise._ops.lookups import INTEGERS
from shardwise._ops.routing import Routed, Routing, Trip, summed
from shardwise._reshard.run import my_coordinate
from shardwise._rules import table
from shardwise._rules.call import Call, Op, OpPlan, RunOp
from shardwise._rules.infer import infer
from shardwise._rules.names import with_torch_keywords
from shardwise._rules.rule import Decline, Dim, Each, Label, LocalShards, Operand, Rule, labels_of
from shardwise._tensor import convert, non_member, tracing
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import ensure_reduced, note_write
from shardwise._tensor.reshard import Reshard
from shardwise._tensor.spec import Spec
from shardwise._utils.trees import leaves, replace_leaves

# Each raises Decline, on all ranks alike and before it has changed anything, if the rows cannot stay.
Way = Callable[[Call], Any]
_MOST_SHARDS_IN_A_GRAPH = 64  # see `Routing`


def _sorts_sharded_keys(input: Operand, dim: int = -1, descending: bool = False, *, stable: Any = None) -> bool:
    return input.ndim == 1 and input.is_sharded(dim) and input.dtype in INTEGERS and descending is False


@table.lowering("sort", when=_sorts_sharded_keys)
def sort_keys(input: DistTensor, *args: Any, **kwargs: Any) -> Any:
    """one dim of integers is sorted on each rank, and rows that are picked in that order stay there"""
    layout = ensure_reduced(input)._spec.layout
    if layout.mean_shard * _MOST_SHARDS_IN_A_GRAPH < len(input):
        tracing.refuse("each rank would have to sort the keys of many others")
    routing = Routing(input._local, Layout(layout.grid, layout.shape, layout.shardings), bool(kwargs.get("stable")))
    keys = _routed(routing.sorted_keys.to(input.dtype, copy=True), (), routing, None)
    order = _routed(routing.indices[routing.order], (), routing, None)
    _link(order).owned = layout.shardings[0]
    return torch.return_types.sort((keys, order))


@table.lowering("argsort", when=_sorts_sharded_keys)
def order_of_keys(input: DistTensor, *args: Any, **kwargs: Any) -> Any:
    """as `sort`"""
    return sort_keys(input, **kwargs)[1]


def _routed(rows: Tensor, columns: Sequence[Sharding], routing: Routing, trip: Trip | None) -> DistTensor:
    """`columns` has the shardings of the dims after the first."""
    sizes = [_size(sharding) if sharding else size for sharding, size in zip(columns, rows.shape[1:], strict=True)]
    layout = Layout(routing.grid, (*routing.layout.shape, *sizes), (*routing.layout.shardings, *columns))
    return wrap(rows, Spec.dense(layout, rows.dtype), Routed(rows, layout, routing, trip))


def _size(sharding: Sharding) -> int:
    return torch.Size(factor.size for factor in sharding).numel()


def _is_routed(tensor: Any) -> bool:
    return isinstance(getattr(tensor, "_link", None), Routed)


def _link(tensor: Any) -> Routed:
    link = getattr(tensor, "_link", None)
    if not isinstance(link, Routed) or link.is_spent or link.rows is not tensor._local:
        raise Decline
    return link


def _layout(tensor: Any, grid: Grid) -> Layout:
    """Of an operand that is not routed."""
    if not isinstance(tensor, Tensor) or _is_routed(tensor):
        raise Decline
    return spec_of(tensor, grid).layout


@world.cached
def _reshard(spec: Spec, shardings: tuple[Sharding, ...], divided: frozenset[int]) -> Reshard:
    needed = Layout(spec.layout.grid, spec.shape, shardings)
    return Reshard(spec.layout, needed, needed.with_partial(divided - needed.sharded_axes), spec.order, True)


def _shard(tensor: Tensor, grid: Grid, shardings: Sequence[Sharding], divided: frozenset[int]) -> Tensor:
    """Of an operand that is not routed, for work that is divided along the given axes."""
    reshard = _reshard(spec_of(tensor, grid), tuple(shardings), divided)
    return local_of(tensor) if reshard.is_idle else reshard_cache.resharded(tensor, local_of(tensor), reshard)


def _axes(*shardings: Sharding) -> frozenset[int]:
    return frozenset(axis for sharding in shardings for axis in sharding_.axes_of(sharding))


def _spread(trip: Trip | None) -> frozenset[int]:
    return frozenset() if trip is None else trip.spread


def _require_everywhere(holds: Tensor, grid: Grid) -> None:
    """For a condition on values. A dry run has none, and takes it to hold."""
    tracing.refuse("whether sorted rows can stay where they are depends on the data")
    misses = holds.logical_not().sum()
    collectives.all_reduce(misses, grid.ranks)
    fails = collectives.has_values(misses) and not world.is_simulated() and bool(misses)
    if non_member.tell_non_members(grid, "routing", fails):
        raise Decline


def _into_shard(index: DistTensor, layout: Layout) -> Tensor:
    """Routed indices into the first dim of `layout`, as indices into this rank's shard."""
    link = _link(index)
    if index.dtype not in INTEGERS or _axes(layout.shardings[0]) != link.routing.axes or not layout.thinnest:
        raise Decline
    runs, rows = layout.shard(link.routing.coordinate)[0], link.at(None)
    is_known = link.owned == layout.shardings[0]
    if is_known and len(runs) == 1:
        return rows - runs[0][0]
    positions, is_mine = local_indices(rows, runs)
    if not is_known:
        _require_everywhere(is_mine, layout.grid)
    return positions


def _lone_index(index: Any) -> Tensor:
    """Of `x[index]` and `x[index, :]`."""
    first, *rest = index if type(index) is tuple and index else (index,)
    is_plain = len(rest) < 2 and all(item is ... or (type(item) is slice and item == slice(None)) for item in rest)
    if not (is_plain and isinstance(first, Tensor) and first.ndim == 1 and first.dtype in INTEGERS):
        raise Decline
    return first


def _along_rows(call: Call) -> tuple[Tensor, Any, list[Any], dict[str, Any]]:
    """The input and index of an op such as `index_select` along the first dim, and its other arguments."""
    named = dict(zip(("input", "dim", "index"), call.args)) | with_torch_keywords(call.kwargs)
    input, dim, index = (named.pop(name, None) for name in ("input", "dim", "index"))
    if not isinstance(input, Tensor) or not isinstance(index, Tensor) or dim not in (0, -input.ndim):
        raise Decline
    return input, index, list(call.args[3:]), named


# ---- picking rows


def _getitem(call: Call) -> Tensor:
    x, index = call.args
    if x.ndim < (len(index) if type(index) is tuple else 1):
        raise Decline
    return _picked(x, _lone_index(index))


def _index_select(call: Call) -> Tensor:
    x, index, _, _ = _along_rows(call)
    return _picked(x, _lone_index(index))


def _picked(x: Tensor, index: Any) -> Tensor:
    if _is_routed(x):
        return _unsorted(x, index)
    link = _link(index)
    routing, layout = link.routing, _layout(x, link.routing.grid)
    if x.ndim not in (1, 2) or x.device != index.device:
        raise Decline
    is_checked = x.is_cpu and tracing.current is None  # or else a bad index ends the job, as on one device
    divided = routing.axes | _spread(link.trip)
    columns = [REPLICATED if _axes(sharding) & divided else sharding for sharding in layout.shardings[1:]]
    try:
        positions, rows, trip = _into_shard(index, layout), layout.shardings[0], None
        divided = routing.axes
    except Decline:  # a table, such as the experts' biases
        positions, rows, trip = link.rows, REPLICATED, link.trip
        if is_checked:
            _require_everywhere((positions >= 0) & (positions < len(x)), routing.grid)
    shard = _shard(x, routing.grid, [rows, *columns], divided)
    return _routed(shard.index_select(0, positions) if is_checked or rows else shard[positions], columns, routing, trip)


def _unsorted(x: Tensor, index: Any) -> Tensor:
    """Routed rows, picked by the inverse of the sort's order."""
    link = _link(x)
    routing = link.routing
    if index.shape != routing.layout.shape or not routing.layout.thinnest or x.device != index.device:
        raise Decline
    wanted, (positions, order) = convert.local_in(index, routing.layout), routing.positions().sort()
    found = torch.searchsorted(positions, wanted.contiguous()).clamp_(max=len(positions) - 1)
    _require_everywhere(positions[found] == wanted, routing.grid)
    return wrap(link.at(None).index_select(0, order[found]), Spec.dense(link.layout, x.dtype))


def _gather(call: Call) -> Tensor:
    x, index, rest, options = _along_rows(call)
    routing = _link(index).routing
    layout = _layout(x, routing.grid)
    if rest or options or x.shape[1:] != index.shape[1:] or any(layout.shardings[1:] + index._layout.shardings[1:]):
        raise Decline
    return _routed(local_of(x).gather(0, _into_shard(index, layout)), layout.shardings[1:], routing, None)


# ---- writing rows back


def _rows_to_write(x: Tensor, index: Any, source: Any) -> tuple[Tensor, Tensor]:
    """The indices into the shard of `x`, and the rows for them."""
    routing = _link(index).routing
    layout, columns = _layout(x, routing.grid), x.shape[1:]
    fits = isinstance(source, Tensor) and source.shape == (len(index), *columns) and source.dtype == x.dtype
    if not (fits and x.ndim and getattr(x, "_link", True) is None and index.shape[1:] in ((), columns)):
        raise Decline
    if not _is_routed(source):
        positions = _into_shard(index, layout)
        full = _shard(source, routing.grid, [REPLICATED, *layout.shardings[1:]], routing.axes)
        return positions, full[routing.positions()]
    link = _link(source)
    if link.routing is not routing or link.layout.shardings[1:] != layout.shardings[1:]:
        raise Decline
    if index.ndim > 1 and any(layout.shardings[1:] + index._layout.shardings[1:]):
        raise Decline
    return _into_shard(index, layout), link.at(None)


def _setitem(call: Call) -> None:
    x, index, source = call.args
    positions, rows = _rows_to_write(x, _lone_index(index), source)
    x._local[positions] = rows
    note_write(x._local, None)


def _written(call: Call) -> Tensor:
    x, index, rest, options = _along_rows(call)
    source = rest.pop(0) if rest else options.pop("source", options.pop("src", None))
    positions, rows = _rows_to_write(x, index, source)
    shard = call.op.func(local_of(x), 0, positions, rows, *rest, **options)
    if not call.op.spelling.is_in_place:
        return wrap(shard.contiguous(), Spec.dense(_layout(x, index._layout.grid), shard.dtype))
    note_write(shard, None)
    return x


# ---- the experts' products


def _grouped_product(call: Call) -> Tensor:
    if [tensor.ndim for tensor in call.tensors] != [2, 3, 1]:
        raise Decline
    x, weight, offsets = call.tensors
    link = _link(x)
    routing, grid, inner = link.routing, link.routing.grid, link.layout.shardings[1]
    experts, _, outer = _layout(weight, grid).shardings
    if (len(offsets), x.shape[1]) != weight.shape[:2] or 0 in weight.shape or _layout(offsets, grid).sharded_axes:
        raise Decline

    def is_aligned(sharding: Sharding) -> bool:
        lengths = sharding[-1].lengths() if sharding else []
        return all(length and length * x.itemsize % ALIGNMENT == 0 for length in lengths)

    if not is_aligned(inner):
        raise Decline
    if len(experts) > 1 or _axes(experts) & _axes(inner):
        experts = REPLICATED
    if not is_aligned(outer) or _axes(outer) & (routing.axes | _axes(inner)):
        outer = REPLICATED
    if tracing.current is not None and not experts:
        place, ends = None, routing.ends_at_home(local_of(offsets))
    else:
        tracing.refuse("how many of the sorted rows a rank holds depends on the data")
        trip = routing.trip(local_of(offsets), experts)
        place, ends = trip if trip.moves else None, trip.offsets
    rows = summed(link.at(place), routing, _axes(outer), in_backward=True)
    shard = _shard(weight, grid, [experts, inner, outer], routing.axes)
    args, kwargs = call.with_tensors([rows, shard, ends])
    is_idle = not len(rows) or grid.coordinate(world.rank()) is None
    product = (dense_product if is_idle else call.op.func)(*args, **kwargs)
    return _routed(summed(product, routing, _axes(inner)), [outer], routing, place)


# ---- ops that do not tell the rows apart


def _counted(call: Call) -> Any:
    """At home a rank has as many rows as its layout says, and for a count their order does not matter."""
    links = list(map(_link, call.tensors))
    if any(link.routing is not links[0].routing for link in links):
        raise Decline
    args, kwargs = call.with_tensors([wrap(link.at(None), Spec.dense(link.layout, link.rows.dtype)) for link in links])
    return call.op.func(*args, **kwargs)


def _shaped_like(call: Call) -> Any:
    link = _link(call.tensors[0])
    stand_in = link.rows.new_empty(link.layout.local_shape(link.routing.coordinate))
    args, kwargs = call.with_tensors([wrap(stand_in, Spec.dense(link.layout, stand_in.dtype)), *call.tensors[1:]])
    return call.op.func(*args, **kwargs)


def _row_label(dims: Sequence[Dim] | Each) -> Label | None:
    first = next(iter(dims.dims if isinstance(dims, Each) else dims), None)
    first = first[0] if isinstance(first, tuple) and len(first) == 1 else first
    return first if isinstance(first, str | int) else None


class _RowByRow:
    """An op whose rule lets the rows be sharded in any way: it runs on whichever a rank has."""

    def __init__(self, call: Call, rule: Rule, operands: list[Operand]) -> None:
        self.rule, self.routed = rule, [i for i, tensor in enumerate(call.tensors) if _is_routed(tensor)]
        self.written = call.written_positions()
        self.inference = inference = infer(rule, operands, [operands[position] for position in self.written])
        self.label = _row_label(rule.inputs.get(operands[self.routed[0]], ()))
        rows = operands[self.routed[0]].layout.shardings[0]
        if rule.checked or rule.addends or not rule.empty_ok or (rule.local and not rule.metas):
            raise Decline
        if inference.shardings.get(self.label, REPLICATED) != rows or self.written not in ([], self.routed[:1]):  # type: ignore[arg-type]
            raise Decline
        for position, (operand, needed) in enumerate(zip(operands, inference.inputs, strict=True)):
            dims = rule.inputs.get(operand, ())
            if position not in self.routed:
                fits = all(self.label not in labels_of(dim) for dim in dims)
            else:
                fits = _row_label(dims) == self.label and needed.shardings == operand.layout.shardings
            if not fits:
                raise Decline
        for declared, output in zip(rule.outputs, inference.outputs, strict=True):
            # With two dims at most, the rows are outermost in memory on one device too.
            if _row_label(declared) != self.label or output.partial or len(output.shardings) > 2:
                raise Decline

    def __call__(self, call: Call) -> Any:
        links = {position: _link(call.tensors[position]) for position in self.routed}
        first = links[self.routed[0]]
        routing, inference = first.routing, self.inference
        trip = first.trip if self.written else next((link.trip for link in links.values() if link.trip), None)
        if any(link.routing is not routing for link in links.values()) or _spread(trip) & inference.axes:
            raise Decline
        shards = [
            summed(links[i].at(trip), routing, arriving.partial if tensor.requires_grad else (), in_backward=True)
            if i in links
            else _shard(tensor, routing.grid, arriving.shardings, inference.axes | _spread(trip))
            for i, (tensor, arriving) in enumerate(zip(call.tensors, inference.gradients, strict=True))
        ]
        args, kwargs = call.with_tensors(shards)
        result = self._kernel(call.op, routing.grid, len(shards[self.routed[0]]))(*args, **kwargs)
        if self.written:
            note_write(first.rows, None)
        if result is first.rows:
            return call.tensors[self.routed[0]]
        outputs = []
        for index, rows in enumerate(leaves(Tensor, result)):
            columns = inference.outputs[min(index, len(inference.outputs) - 1)].shardings[1:]
            outputs.append(made := _routed(rows, columns, routing, trip))
            if self.rule.is_view:
                made = outputs[-1] = wrap(rows, Spec.like(self.rule.metas[index], made._layout), made._link)
                template = call.with_tensors([None])
                _link(made).view_of = first, functools.partial(self._view, call.op, routing.grid, template, index)
            if first.owned:
                _link(made).owned = first.owned if self.rule.is_view else _of_quotients(first.owned, call)
        return replace_leaves(Tensor, result, outputs)

    def _kernel(self, op: Op, grid: Grid, length: int) -> Callable[..., Any]:
        if self.rule.local is None:
            return op.func
        shardings = {label: sharding for label, sharding in self.inference.shardings.items() if label != self.label}
        sizes: Any = {**self.inference.sizes, self.label: length}
        return self.rule.local(LocalShards(op.func, shardings, sizes, my_coordinate(grid)))

    def _view(self, op: Op, grid: Grid, template: Any, index: int, base: Tensor) -> Tensor:
        args, kwargs = template
        views: list[Tensor] = leaves(Tensor, self._kernel(op, grid, len(base))(base, *args[1:], **kwargs))
        return views[index]


def _of_quotients(owned: Sharding, call: Call) -> Sharding:
    """`indices // k` finds the token of a row, and still points into this rank's shard. Nothing else is followed."""
    key, size, divisor = call.op.spelling.key, _size(owned), call.args[-1]
    is_floor = key == "floor_divide" or (key == "div" and call.kwargs.get("rounding_mode") is not None)
    if not is_floor or type(divisor) is not int or divisor <= 0 or size % divisor:
        return REPLICATED
    parts = sharding_.split(owned, [size // divisor, divisor])
    return parts[0] if parts and not parts[1] else REPLICATED


# ---- planning


_WAYS: dict[object, Way] = {
    "index_select": _index_select,
    "gather": _gather,
    "setitem": _setitem,
    **dict.fromkeys(["index_copy", "index_add", "scatter", "scatter_add"], _written),
    **dict.fromkeys(["_grouped_mm", "transformers::grouped_mm_fallback"], _grouped_product),
    **dict.fromkeys(["histc", "bincount"], _counted),
    **dict.fromkeys(["empty_like", "zeros_like", "ones_like", "full_like"], _shaped_like),
}


def _declined(call: Call) -> Any:
    raise Decline


def _opened(call: Call) -> Any:
    return _internals.run_body(call.op.func, DistTensor, call.args, call.kwargs)


def _way(call: Call, grid: Grid) -> Way:
    key = call.op.spelling.key
    if call.kwargs.get("out") is not None or call.op.has_user_rule:
        return _declined
    if key in _WAYS:
        return _WAYS[key]
    if key == "getitem" and len(call.tensors) > 1:
        return _getitem
    if not call.op.has_entry:
        return _opened if call.op.can_open and str(key).startswith("F.") else _declined
    operands = [spec_of(tensor, grid).operand() for tensor in call.tensors]
    try:
        rule = table.consult(key, call.op.func, *call.with_tensors(operands))
        is_usable = isinstance(rule, Rule) and call.args and (call.args[0] is call.tensors[0] or not rule.is_view)
        return _RowByRow(call, rule, operands) if is_usable and isinstance(rule, Rule) else _declined
    except Decline:
        return _declined


def _plan(call: Call, again: RunOp) -> OpPlan:
    grid = next(filter(_is_routed, call.tensors))._layout.grid  # type: ignore[attr-defined]
    layouts = [tensor._spec.layout for tensor in call.tensors if isinstance(tensor, DistTensor)]
    way: Way = _declined
    if any(layout.partial for layout in layouts):
        way = functools.partial(_once_reduced, again=again)
    elif all(layout.grid is grid for layout in layouts):
        needs_joining = cross_mesh.needs_joining(call, grid)
        way = functools.partial(cross_mesh.run_joined, grid=grid, again=again) if needs_joining else _way(call, grid)

    def run(op: Op, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any], *_: Any) -> Any:
        try:
            return way(Call(op, args, kwargs, tensors))
        except Decline:
            for tensor in filter(_is_routed, tensors):
                ensure_reduced(tensor)
        return again(op, args, kwargs)

    return run


def _once_reduced(call: Call, again: RunOp) -> Any:
    for tensor in call.tensors:
        if isinstance(tensor, DistTensor) and tensor._spec.layout.partial:
            ensure_reduced(tensor)
    return again(call.op, call.args, call.kwargs)


Routed.planner = staticmethod(_plan)
