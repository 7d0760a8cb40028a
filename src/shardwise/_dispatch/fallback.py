"""The plan for a function without an entry: gather, run on full tensors, and write changed arguments back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer, world
from shardwise._dispatch import large_gathers, refusals
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._rules.call import Call, Op
from shardwise._tensor import non_member, sub_mesh
from shardwise._tensor.dist_tensor import DistTensor, Link, local_of, wrap
from shardwise._tensor.links import Mirror, ensure_reduced, note_write
from shardwise._tensor.reshard import plain_reshard
from shardwise._tensor.spec import Fit, Spec
from shardwise._utils.trees import map_leaves


class Fallback:
    """Runs a call on full tensors, with replicated results. With replicated operands it gathers nothing."""

    def __init__(self, call: Call, grid: Grid) -> None:
        self.grid = grid
        self.written = call.written_positions()
        self.has_non_members = non_member.has_non_members(grid)
        self.is_outside = grid.coordinate(world.rank()) is None
        layouts = [t._spec.layout for t in call.tensors if isinstance(t, DistTensor)]
        self.has_work = self.has_non_members or not all(layout.is_replicated for layout in layouts)
        self._needs_report: bool | None = None
        self._is_checked = not self.has_work
        self._last: tuple[object, Spec | None] = (None, None)

    def __call__(self, call: Call) -> Any:
        if not self._is_checked:
            refusals.raise_before_gathering(call)
            self._is_checked = True
        if self.has_non_members and self._needs_report is None:
            self._needs_report = non_member.needs_report(call)
        return self.run_on_members(call)

    def run_on_replicas(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any], local: Any, named: Any
    ) -> Any:
        """The plan of a call that has no work and is not known to write."""
        if any(type(tensor) is DistTensor and tensor._link is not None for tensor in tensors):
            return self.run_on_members(Call(op, args, kwargs, tensors))
        shards = list(map(local_of, tensors))
        versions = list(map(_internals.version_of, shards))
        result = op.func(*local, **named)
        if type(result) is Tensor and versions == list(map(_internals.version_of, shards)):
            return self._wrap(tensors, shards, {}, result)
        return self._conclude(Call(op, args, kwargs, tensors), shards, {}, versions, [], result)

    def run_on_members(self, call: Call) -> Any:
        shards, mirrors = self._gather(call)
        versions = list(map(_internals.version_of, shards))
        shapes = [(shard.shape, shard.stride()) for shard in map(shards.__getitem__, self.written)]
        args, kwargs = call.with_tensors(shards)
        kernel = non_member.following_autocast(call.op.func) if self.is_outside else call.op.func
        run = functools.partial(kernel, *args, **kwargs)
        result = (
            non_member.run_and_report(call.op.title, self.grid, shards, self.written, run)
            if self._needs_report
            else run()
        )
        return self._conclude(call, shards, mirrors, versions, shapes, result)

    def _conclude(
        self,
        call: Call,
        shards: list[Tensor],
        mirrors: dict[int, Mirror],
        versions: list[int],
        shapes: Any,
        result: Any,
    ) -> Any:
        """`versions` of the shards, and `shapes` of those known to be written, are from before the call."""
        written = self.written or [i for i, shard in enumerate(shards) if _internals.version_of(shard) != versions[i]]
        for position in {id(call.tensors[i]): i for i in written}.values():
            tensor, shard = call.tensors[position], shards[position]
            if not isinstance(tensor, DistTensor):
                continue
            if self.written and (shard.shape, shard.stride()) != shapes[written.index(position)]:
                tensor._become(wrap(shard, Spec.like(shard, Layout(self.grid, shard.shape))))
            elif id(tensor) in mirrors:
                mirrors[id(tensor)].write_back()
            else:
                note_write(shard, tensor._link)
        return map_leaves(Tensor, functools.partial(self._wrap, call.tensors, shards, mirrors), result)

    def _gather(self, call: Call) -> tuple[list[Tensor], dict[int, Mirror]]:
        mirrors: dict[int, Mirror] = {}
        for tensor in call.tensors:
            if isinstance(tensor, DistTensor) and id(tensor) not in mirrors:
                layout = ensure_reduced(tensor)._spec.layout
                if layout.sharded_axes:
                    gather = observer.Gather(call.op.title, layout, layout.replicated(), is_fallback=True)
                    observer.announce(gather)
                    large_gathers.warn(gather, tensor.dtype)
                    full = plain_reshard(layout, layout.replicated(), tensor._spec.order)(tensor._local, fresh=True)
                    mirrors[id(tensor)] = Mirror(tensor, full, layout.replicated())
        for tensor in map(call.tensors.__getitem__, self.written):
            link = mirrors.get(id(tensor)) or getattr(tensor, "_link", None)
            if isinstance(link, Mirror):
                link.check_writable(local_of(tensor))
        return [mirrors[id(t)].copy if id(t) in mirrors else local_of(t) for t in call.tensors], mirrors

    def _wrap(self, tensors: list[Tensor], shards: list[Tensor], mirrors: dict[int, Mirror], result: Tensor) -> Tensor:
        if isinstance(result, DistTensor) or not sub_mesh.is_strided(result):
            return result  # sparse and nested tensors have no layouts, and plain means replicated
        link: Link | None = None
        fit = Fit.DENSE
        for tensor, shard in zip(tensors, shards, strict=True):
            if shard is result:
                return tensor
            if isinstance(tensor, DistTensor) and _internals.same_storage(shard, result):
                link = mirrors.get(id(tensor)) or tensor._link
                fit = Fit.DENSE if id(tensor) in mirrors else tensor._spec.fit
        form = (result.shape, result.stride(), result.dtype, result.storage_offset(), fit)
        last_form, spec = self._last
        if spec is None or form != last_form:
            spec = Spec.like(result, Layout(self.grid, result.shape), fit)
            self._last = form, spec
        return wrap(result, spec, link)
