"""After `x.data = value` or `x.grad = value` one device has one memory. In two layouts there are two, kept in step.

Neither keeps the other alive. Whether the value still lives may differ between ranks, so they vote before they talk.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import collectives, lineage, world
from shardwise._layout.layout import Layout
from shardwise._reshard.run import route
from shardwise._reshard.transfer import transfer
from shardwise._tensor import non_member, pipeline_hooks, sub_mesh, tracing
from shardwise._tensor.dist_tensor import DistTensor, Link, local_of
from shardwise._tensor.links import Mirror, count_in, count_write
from shardwise._utils import callsite, scopes

_SAMPLED_BYTES = 256
_TIES_BETWEEN_SWEEPS = 64
_TIES, _TIED, _HOOKS = "shardwise_ties", "shardwise_tied", "_shardwise_tie_hooks"
on_first_plain_tie: list[Callable[[], None]] = []


class _View(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(shard: Tensor) -> _View:
        return _View(tuple(shard.shape), shard.stride(), int(shard.storage_offset()))

    @property
    def end(self) -> int:
        reach = sum((size - 1) * step for size, step in zip(self.size, self.stride, strict=True))
        return self.offset if 0 in self.size else self.offset + reach + 1

    def span(self, dtype: torch.dtype) -> range:
        return range(self.offset * dtype.itemsize, self.end * dtype.itemsize)


class _Place:
    """Where a tensor's shard lies, without a hold on its memory. That of a resharded view is found through its base."""

    def __init__(self, shard: Tensor, layout: Layout, link: Link | None) -> None:
        self.layout, self.view, self.dtype, self.device = layout, _View.of(shard), shard.dtype, shard.device
        self.has_values, self.base, self.home = collectives.has_values(shard), None, self
        if isinstance(link, Mirror):
            self.base = _Place(link.base, link.base_layout, link.base_link)
            self.home, self.copy_layout, self.copy_view = self.base.home, link.layout, _View.of(link.copy)
        else:
            self.storage = weakref.ref(shard.untyped_storage())
            self.notes = vars(shard.untyped_storage())
            self.span = self.view.span(shard.dtype)

    @property
    def is_alive(self) -> bool:
        return self.home.storage() is not None

    def sample(self, storage: torch.UntypedStorage) -> bytes:
        step = max(len(self.span) // _SAMPLED_BYTES, 1) | 1  # odd, so that it meets every byte of an element
        memory = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        return bytes(memory[self.span.start : self.span.stop : step].tolist())

    def read(self) -> Tensor:
        if self.base is not None:
            return self._copy_of(self.base).as_strided(*self.view)
        storage = self.storage() if self.has_values else None
        if storage is None:
            return self._empty(self.view)
        size, stride, offset = self.view
        return torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, offset, size, stride)

    def write(self, shard: Tensor) -> None:
        if self.base is not None:
            copy = self._copy_of(self.base)
            if self.has_values:
                copy.as_strided(*self.view).copy_(shard)
            self.base.write(_moved(copy, self.copy_layout, self.base.layout))
        elif self.is_alive:
            if self.has_values:
                self.read().copy_(shard)
            count_in(self.notes)

    def _copy_of(self, base: _Place) -> Tensor:
        copy, values = self._empty(self.copy_view), _moved(base.read(), base.layout, self.copy_layout)
        return copy.copy_(values) if self.has_values else copy

    def _empty(self, view: _View) -> Tensor:
        if not self.has_values:
            return _internals.fake_empty((view.end,), (1,), self.dtype, self.device).as_strided(*view)
        return torch.empty(view.end, dtype=self.dtype, device=self.device).as_strided(*view)


def _moved(shard: Tensor, source: Layout, target: Layout) -> Tensor:
    return route(source, target)(shard) if source.grid is target.grid else transfer(shard, source, target)


def _place_of(tensor: Tensor, like: Layout) -> _Place:
    if isinstance(tensor, DistTensor):
        return _Place(tensor._local, tensor._spec.layout.reduced(), tensor._link)
    grid = sub_mesh.world_grid() if non_member.has_non_members(like.grid) else like.grid
    return _Place(tensor, Layout(grid, tensor.shape), None)


class _Tie:
    """It lives on the storage of `own`, whose writes go to `other` at once. The way back waits for a use of `own`."""

    def __init__(self, own: DistTensor, other: Tensor, assignment: str) -> None:
        self.own, self.other = _place_of(own, own._spec.layout), _place_of(other, own._spec.layout)
        self.assignment, self.is_busy = assignment, False
        self.ranks = tuple(sorted({*self.own.layout.grid.ranks, *self.other.layout.grid.ranks}))
        self.counter = local_of(other).detach()  # its version counter, without its memory
        with torch.inference_mode(self.counter.is_inference()):
            self.counter.data = self.counter.new_empty(0)
        self.is_plain = type(other) is not DistTensor
        self.span = _View.of(other).span(other.dtype)  # as on one device, and so the same on all ranks
        self.note()
        self.own.home.notes.setdefault(_TIES, []).append(self)
        self.other.home.notes.setdefault(_TIED, weakref.WeakSet()).add(self)
        while self.is_plain and on_first_plain_tie:
            on_first_plain_tie.pop()()

    def _counts(self) -> object:
        return self.other.home.notes.get("shardwise_writes", 0), _internals.version_of(self.counter)

    def _sample(self) -> bytes | None:
        """Nothing counts the writes to a plain tensor through `.data` or NumPy."""
        storage = self.other.storage() if self.is_plain else None
        return None if storage is None else self.other.sample(storage)

    def note(self) -> None:
        self.counts, self.sample = self._counts(), self._sample()

    @property
    def is_stale(self) -> bool:
        return self.counts != self._counts() or self._sample() not in (None, self.sample)

    def overlaps(self, tie: _Tie) -> bool:
        return self.span.start < tie.span.stop and tie.span.start < self.span.stop

    def ends(self) -> bool:
        """It does once the other has been freed on all ranks, which call this."""
        if world.rank() not in self.ranks or not self._can_communicate():
            return False
        with self._working():
            if collectives.any_rank(self.other.is_alive, self.ranks):
                return False
        self.own.home.notes[_TIES].remove(self)
        return True

    def write_through(self) -> None:
        if self.is_busy or world.rank() not in self.ranks:
            return
        if not self._can_communicate():
            if self.other.is_alive:
                gc.collect()
            if self.other.is_alive:
                raise self._error("a write inside a pipeline or a backward pass cannot reach the other")
            return
        if self.ends():
            return
        with self._working():
            shard = _moved(self.own.read(), self.own.layout, self.other.layout)
            if self.is_stale:
                raise self._error("both have been written")
            # Other parts of one buffer, as `vector_to_parameters` hands them out, stay up to date.
            ties = self.other.home.notes[_TIED]
            apart = [tie for tie in ties if tie.counts == tie._counts() and not tie.overlaps(self)]
            self.other.write(shard)
            for tie in apart:
                tie.counts = tie._counts()
            self.note()
        warnings.warn(
            f"after `{self.assignment}` the two share memory on one device. Here their layouts differ, so each write "
            "is sent to the other, which is right but slow; assign a clone() if they need not share.",
            stacklevel=callsite.stack_level(),
        )

    def catch_up(self) -> None:
        if self.is_busy or not self.is_stale:
            return
        own, other, source = self.own, self.other, self.other.layout
        is_local = source.is_replicated and other.base is None and len(source.grid.ranks) == len(self.ranks)
        if not (is_local and own.base is None) and not self._can_communicate():
            raise self._error("a write cannot reach the other inside a pipeline or a backward pass")
        with self._working():
            if not other.is_alive if is_local else collectives.any_rank(not other.is_alive, self.ranks):
                raise self._error("the other one was written and then freed")
            source = Layout(own.layout.grid, source.shape) if is_local else source
            own.write(_moved(other.read(), source, own.layout) if own.has_values or not is_local else own.read())
        self.note()

    def _can_communicate(self) -> bool:
        """Ranks outside a mesh do not run all of a stage's code, nor every backward pass."""
        if tracing.current is not None:
            return False
        is_staged = pipeline_hooks.current is not None or "Pipeline.step" in scopes.current()
        is_alone = is_staged or _internals.current_graph_task() >= 0
        return not is_alone or len(self.ranks) == len(self.own.layout.grid.ranks)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self.is_busy = True
        try:
            with torch.inference_mode(False), torch.no_grad(), lineage.labelled("an assigned value"):
                yield
        finally:
            self.is_busy = False

    def _error(self, trouble: str) -> RuntimeError:
        return RuntimeError(
            f"after `{self.assignment}` the two share memory on one device. Here their layouts differ, and {trouble}; "
            "assign a clone() if they need not share, or else a value in the same layout"
        )


def take_last_samples(storage: torch.UntypedStorage) -> None:
    """Called as any storage is freed. Otherwise an uncounted write to a plain value just before would be lost."""
    for tie in getattr(storage, _TIED, ()):
        if tie.is_plain and not sys.is_finalizing():
            with _internals.without_torch_function(), _internals.below_dispatch_modes():
                if tie.other.sample(storage) != tie.sample:
                    tie.counts = None


def _ties_of(shard: Tensor) -> list[_Tie]:
    ties: list[_Tie] = getattr(shard.untyped_storage(), _TIES, [])
    return ties


class _Tied(Link):
    """The link of a tensor that must hear of writes to what it was tied to."""

    holds_values = True

    def update(self, tensor: DistTensor) -> None:
        ties = _ties_of(tensor._local)
        for tie in ties[:]:
            tie.catch_up()
        if not any(tie.other.is_alive for tie in ties):
            tensor._link = None


def is_wider(value: Tensor, layout: Layout) -> bool:
    """Whether a value lies on other ranks than the layout's, whose copies would miss a write to shared memory."""
    if isinstance(value, DistTensor):
        return value._spec.layout.grid.plain is not layout.grid.plain
    return non_member.has_non_members(layout.grid)


def can_hold_gradient(value: Tensor, layout: Layout) -> bool:
    """What autograd adds to a resharded view would not reach its base, and be lost at its next refresh."""
    return not (is_wider(value, layout) or isinstance(getattr(value, "_link", None), Mirror))


def tie(tensor: DistTensor, other: Tensor, assignment: str) -> None:
    """One of the two has taken the other's values, where one device would have it take its memory."""
    has_no_values = tensor.is_meta or other.is_meta or tracing.current is not None or world.current.is_dry_run
    if has_no_values or not sub_mesh.is_strided(other):
        return
    ties = _Tie(tensor, other, assignment).own.home.notes[_TIES]
    for earlier in ties[:-1] if not len(ties) % _TIES_BETWEEN_SWEEPS else ():  # of a tensor that is never written
        earlier.ends()
    if tensor._link is None:
        tensor._link = _Tied()


def follow_accumulation(leaf: Tensor) -> None:
    """Autograd adds to a tied `.grad` without a word to us. The hooks stay until it finds one without ties."""
    if _HOOKS in vars(leaf) or not (leaf.is_leaf and leaf.requires_grad):
        return
    owner = weakref.ref(leaf)

    def before(_: Tensor) -> None:
        gradient = getattr(owner(), "grad", None)
        for each in _ties_of(gradient) if type(gradient) is Tensor and gradient.layout is torch.strided else ():
            each.catch_up()

    def after(leaf: Any) -> None:
        if type(gradient := leaf.grad) is not Tensor or gradient.layout is not torch.strided:
            return
        count_write(gradient)
        for handle in () if _ties_of(gradient) else vars(leaf).pop(_HOOKS):
            handle.remove()

    vars(leaf)[_HOOKS] = leaf.register_hook(before), leaf.register_post_accumulate_grad_hook(after)
