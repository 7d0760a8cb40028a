"""For any function without an entry: gather, run it whole, return replicated, and write changed arguments back."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._comm import callers, observer
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._rules.arguments import map_leaves
from shardwise._tensor import meshes, outside
from shardwise._tensor.call import Call, Op
from shardwise._tensor.dist_tensor import DistTensor, block_of, wrap
from shardwise._tensor.links import Link, Mirror, note_write, settle
from shardwise._tensor.moves import plain_move
from shardwise._tensor.spec import Fit, Spec

_LARGE_BYTES = 16 * 2**20
_warned: set[str] = set()


class Fallback:
    """With replicated operands it gathers nothing, and is simply how such a call runs."""

    def __init__(self, call: Call, grid: Grid) -> None:
        self.grid = grid
        self.written = call.written_positions()
        self.has_outsiders = outside.has_outsiders(grid)
        layouts = [t._spec.layout for t in call.tensors if isinstance(t, DistTensor)]
        self.has_work = self.has_outsiders or not all(layout.is_replicated for layout in layouts)
        self._needs_report: bool | None = None
        self._last: tuple[object, Spec | None] = (None, None)

    def __call__(self, call: Call) -> Any:
        if self.has_outsiders and self._needs_report is None:
            self._needs_report = outside.needs_report(call)
        return self.run_on_members(call)

    def run_on_replicas(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any], local: Any, named: Any
    ) -> Any:
        """The plan of a call that has no work and is not known to write."""
        if any(type(tensor) is DistTensor and tensor._link is not None for tensor in tensors):
            return self.run_on_members(Call(op, args, kwargs, tensors))
        blocks = list(map(block_of, tensors))
        versions = list(map(_internals.version_of, blocks))
        result = op.func(*local, **named)
        if type(result) is Tensor and versions == list(map(_internals.version_of, blocks)):
            return self._wrap(tensors, blocks, {}, result)
        return self._conclude(Call(op, args, kwargs, tensors), blocks, {}, versions, [], result)

    def run_on_members(self, call: Call) -> Any:
        blocks, mirrors = self._gather(call)
        versions = list(map(_internals.version_of, blocks))
        shapes = [(block.shape, block.stride()) for block in map(blocks.__getitem__, self.written)]
        args, kwargs = call.with_tensors(blocks)
        run = functools.partial(call.op.func, *args, **kwargs)
        result = (
            outside.run_and_report(call.op.title, self.grid, blocks, self.written, run) if self._needs_report else run()
        )
        return self._conclude(call, blocks, mirrors, versions, shapes, result)

    def _conclude(
        self,
        call: Call,
        blocks: list[Tensor],
        mirrors: dict[int, Mirror],
        versions: list[int],
        shapes: Any,
        result: Any,
    ) -> Any:
        """`versions` of the blocks, and `shapes` of those known to be written, are from before the call."""
        written = self.written or [i for i, block in enumerate(blocks) if _internals.version_of(block) != versions[i]]
        for position in {id(call.tensors[i]): i for i in written}.values():
            tensor, block = call.tensors[position], blocks[position]
            if not isinstance(tensor, DistTensor):
                continue
            if self.written and (block.shape, block.stride()) != shapes[written.index(position)]:
                tensor._become(wrap(block, Spec.like(block, Layout(self.grid, block.shape))))
            elif id(tensor) in mirrors:
                mirrors[id(tensor)].write_back()
            else:
                note_write(block, tensor._link)
        return map_leaves(Tensor, functools.partial(self._wrap, call.tensors, blocks, mirrors), result)

    def _gather(self, call: Call) -> tuple[list[Tensor], dict[int, Mirror]]:
        mirrors: dict[int, Mirror] = {}
        for tensor in call.tensors:
            if isinstance(tensor, DistTensor) and id(tensor) not in mirrors:
                layout = settle(tensor)._spec.layout
                if layout.cut_axes:
                    _announce(call.op.title, tensor)
                    whole = plain_move(layout, layout.replicated(), tensor._spec.order)(tensor._local, fresh=True)
                    mirrors[id(tensor)] = Mirror(tensor, whole, layout.replicated())
        for tensor in map(call.tensors.__getitem__, self.written):
            link = mirrors.get(id(tensor)) or getattr(tensor, "_link", None)
            if isinstance(link, Mirror):
                link.check_writable(block_of(tensor))
        return [mirrors[id(t)].copy if id(t) in mirrors else block_of(t) for t in call.tensors], mirrors

    def _wrap(self, tensors: list[Tensor], blocks: list[Tensor], mirrors: dict[int, Mirror], result: Tensor) -> Tensor:
        if isinstance(result, DistTensor) or not meshes.is_strided(result):
            return result  # sparse and nested tensors have no layouts, and plain means replicated
        link: Link | None = None
        fit = Fit.DENSE
        for tensor, block in zip(tensors, blocks, strict=True):
            if block is result:
                return tensor
            if isinstance(tensor, DistTensor) and _internals.same_storage(block, result):
                link = mirrors.get(id(tensor)) or tensor._link
                fit = Fit.DENSE if id(tensor) in mirrors else tensor._spec.fit
        form = (result.shape, result.stride(), result.dtype, result.storage_offset(), fit)
        last_form, spec = self._last
        if spec is None or form != last_form:
            spec = Spec.like(result, Layout(self.grid, result.shape), fit)
            self._last = form, spec
        return wrap(result, spec, link)


def _announce(op: str, tensor: DistTensor) -> None:
    layout = tensor._spec.layout
    observer.announce(observer.Gather(op, layout, layout.replicated(), is_fallback=True))
    if tensor.nbytes >= _LARGE_BYTES and op not in _warned:
        _warned.add(op)
        warnings.warn(
            f"{op} has no rule for this call, so every rank gathers {layout} ({tensor.nbytes / 2**20:.0f} MiB) and "
            "runs it whole. The result is right; shardwise.register_rule can keep it on shards.",
            stacklevel=callers.stack_level(),
        )
