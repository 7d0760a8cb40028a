"""What ties a DistTensor to more than its own block: a pending reduction, or the base of a view that had to move.

A link is shared by a tensor and its views. Most tensors have none.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import observer, scalars
from shardwise._comm.collectives import Ranks
from shardwise._layout.layout import Layout
from shardwise._reshard.run import my_peers
from shardwise._tensor.moves import plain_move

if TYPE_CHECKING:
    from shardwise._tensor.dist_tensor import DistTensor


def count_write(block: Tensor) -> None:
    """Our own counter, on the storage: `.data`, fused optimizers and inference tensors bypass `_version`."""
    storage: Any = block.untyped_storage()
    storage.shardwise_writes = getattr(storage, "shardwise_writes", 0) + 1


def stamp_of(block: Tensor) -> tuple[int, int]:
    """Changes whenever the block or an alias of it is written."""
    return getattr(block.untyped_storage(), "shardwise_writes", 0), _internals.version_of(block)


class Pending:
    """A block that is one term of a reduction. It is reduced in place, so that all its views stay one with it."""

    def __init__(self, block: Tensor, layout: Layout, ranks: Ranks | None = None) -> None:
        self.values: Tensor | None = block.data  # not a write that autograd should see
        self.layout, self.ranks, self.op = layout, ranks or my_peers(layout.grid, layout.partial), layout.op

    def resolve(self, purpose: str = "") -> None:
        if self.values is not None:
            with _writable(self.values):
                _all_reduce(self.values, [self], purpose)
            self.values = None

    def update(self, tensor: DistTensor) -> None:
        """Take note if the reduction was done through another view. It never communicates."""
        if self.values is None:
            tensor._spec, tensor._link = tensor._spec.reduced, None


def _all_reduce(values: Tensor, links: Sequence[Pending], purpose: str) -> None:
    if not observer.active:
        return scalars.all_reduce(values, links[0].ranks, links[0].op, purpose)
    cargo = observer.Cargo([observer.Load(link.layout, link.layout.reduced()) for link in links])
    observer.carrying(cargo, lambda: scalars.all_reduce(values, links[0].ranks, links[0].op, purpose))


def resolve_together(links: Sequence[Pending], purpose: str = "") -> None:
    """Small reductions of one kind share an all-reduce."""
    batches: dict[object, list[tuple[Pending, Tensor]]] = {}
    for link in dict.fromkeys(links):
        if link.values is not None:
            batches.setdefault((link.ranks, link.op, link.values.dtype, link.values.device), []).append(
                (link, link.values)
            )
    for batch in batches.values():
        first = batch[0][0]
        if len(batch) == 1:
            first.resolve(purpose)
            continue
        flat = torch.cat([values.reshape(-1) for _, values in batch])
        _all_reduce(flat, [link for link, _ in batch], purpose)
        for (link, values), total in zip(batch, flat.split([values.numel() for _, values in batch]), strict=True):
            with _writable(values):
                values.copy_(total.view(values.shape))
            link.values = None


def _writable(block: Tensor) -> Any:
    return torch.inference_mode() if block.is_inference() else _NO_CONTEXT


_NO_CONTEXT = contextlib.nullcontext()


class Mirror:
    """A moved copy that stands for its base, as behind `x[3]` on a cut dim. Views of the copy act as views of the base.

    Writes to the copy are sent back at once, and a read refreshes it if the base was written. Both
    share one version counter, which neither transfer advances.
    """

    def __init__(self, base: DistTensor, copy: Tensor, layout: Layout) -> None:
        # An alias, because `base.data = ...` or `base.t_()` must not change what its views refer to.
        self.base = base._local.view_as(base._local)
        self.base_layout, self.base_link = base._spec.layout, base._link
        self.copy, self.layout = copy, layout
        self.tracks_gradients = torch.is_grad_enabled()
        self._note()

    def _note(self) -> None:
        self.stamp = stamp_of(self.base)
        self.histories = _internals.root_of(self.base).grad_fn, self.copy.grad_fn

    @property
    def is_stale(self) -> bool:
        return self.stamp != stamp_of(self.base) or (isinstance(self.base_link, Mirror) and self.base_link.is_stale)

    @property
    def history_is_stale(self) -> bool:
        return self.tracks_gradients and _internals.root_of(self.base).grad_fn is not self.histories[0]

    def update(self, tensor: DistTensor | None = None) -> None:
        if not self.is_stale:
            return
        if isinstance(self.base_link, Mirror):
            self.base_link.update()
        _overwrite(self.copy, self.layout, self.base, self.base_layout, self.history_is_stale)
        self._note()

    def check_writable(self, written: Tensor) -> None:
        """Raise what one device would, before the copy is changed."""
        root = _internals.root_of(self.base)
        if isinstance(self.base_link, Mirror):
            self.base_link.check_writable(written)
        elif torch.is_grad_enabled() and written.requires_grad and root.is_leaf and root.requires_grad:
            raise RuntimeError(
                "a leaf Variable that requires grad, or a view of one, is being used in an in-place operation; "
                "change it under torch.no_grad()"
            )

    def write_back(self) -> None:
        _overwrite(self.base, self.base_layout, self.copy, self.layout, self.copy.grad_fn is not self.histories[1])
        if self.copy.is_inference() and not self.base.is_inference():
            torch.autograd.graph.increment_version(self.base)
        count_write(self.copy)
        note_write(self.base, self.base_link)
        self._note()


def _overwrite(target: Tensor, target_layout: Layout, source: Tensor, source_layout: Layout, history: bool) -> None:
    move = plain_move(source_layout, target_layout, None)
    if not history:
        with _writable(target):
            target.data.copy_(move.forward(source.detach()))
        count_write(target)
        return
    with torch.inference_mode(False), torch.enable_grad():
        moved = move(source)
        # Step back first, not afterwards: views remember the version at which they last saw their base's history.
        _internals.set_version(target, _internals.version_of(target) - 1)
        target.copy_(moved)


Link = Pending | Mirror


def note_write(block: Tensor, link: Link | None) -> None:
    count_write(block)
    if isinstance(link, Mirror):
        link.write_back()


def settle(tensor: DistTensor) -> DistTensor:
    """Make the block hold the tensor's current, complete values. It may communicate."""
    link = tensor._link
    if link is not None:
        if isinstance(link, Pending):
            link.resolve()
        link.update(tensor)
    return tensor
