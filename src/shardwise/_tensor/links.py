"""Links, which tie a DistTensor to a partial reduction, or to the base of a view that had to be resharded.

A link is shared by a tensor and its views. Most tensors have none.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import collectives, observer
from shardwise._comm.collectives import Ranks
from shardwise._layout.layout import Layout
from shardwise._reshard.run import my_peers
from shardwise._tensor import provenance, tracing
from shardwise._tensor.dist_tensor import DistTensor, Link
from shardwise._tensor.reshard import plain_reshard


def count_write(shard: Tensor) -> None:
    """Our own counter, on the storage: `.data`, fused optimizers and inference tensors bypass `_version`."""
    count_in(shard.untyped_storage().__dict__)


def count_in(notes: dict[str, Any]) -> None:
    notes["shardwise_writes"] = notes.get("shardwise_writes", 0) + 1
    if "shardwise_copies" in notes:
        for copies in notes.pop("shardwise_copies"):
            copies.clear()
    if "shardwise_ties" in notes:
        for tie in notes["shardwise_ties"][:]:
            tie.write_through()


class Copies(dict[object, Tensor]):
    """Resharded copies of a shard, by their layouts."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def free_at_next_write(self, shard: Tensor) -> None:
        """The shard's storage does not keep them alive."""
        vars(shard.untyped_storage()).setdefault("shardwise_copies", weakref.WeakSet()).add(self)


def stamp_of(shard: Tensor) -> tuple[int, int]:
    """Changes whenever the shard or an alias of it is written."""
    version = -1 if shard.is_inference() else _internals.version_of_normal(shard)
    return getattr(shard.untyped_storage(), "shardwise_writes", 0), version


class PartialLink(Link):
    """A shard that is one term of a reduction. It is reduced in place, so that all its views stay one with it."""

    is_partial = True

    def __init__(self, shard: Tensor, layout: Layout, ranks: Ranks | None = None) -> None:
        self.values: Tensor | None = shard.data  # not a write that autograd should see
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


def _all_reduce(values: Tensor, links: Sequence[PartialLink], purpose: str) -> None:
    if not observer.active:
        return collectives.all_reduce(values, links[0].ranks, links[0].op, purpose)
    payload = observer.Payload([observer.PayloadItem(link.layout, link.layout.reduced()) for link in links])
    observer.with_payload(payload, lambda: collectives.all_reduce(values, links[0].ranks, links[0].op, purpose))


def resolve_together(links: Sequence[PartialLink], purpose: str = "") -> None:
    """Small reductions of one kind share an all-reduce."""
    batches: dict[object, list[tuple[PartialLink, Tensor]]] = {}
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


def _writable(shard: Tensor) -> Any:
    return torch.inference_mode() if shard.is_inference() else _NO_CONTEXT


_NO_CONTEXT = contextlib.nullcontext()


class Mirror(Link):
    """A resharded copy that stands for its base, as behind `x[3]` on a sharded dim. Its views act as the base's.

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

    def history(self, shard: Tensor) -> Tensor:
        # Asking a stale copy would make torch rebuild its history too early.
        return self.base if self.history_is_stale else shard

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
    tracing.refuse("it keeps a resharded view and its base in step")
    reshard = plain_reshard(source_layout, target_layout, None)
    if not history:
        with _writable(target):
            target.data.copy_(reshard.forward(source.detach()))
        count_write(target)
        return
    with torch.inference_mode(False), torch.enable_grad():
        resharded = reshard(source)
        # Step back first, not afterwards: views remember the version at which they last saw their base's history.
        _internals.set_version(target, _internals.version_of(target) - 1)
        target.copy_(resharded)


def note_write(shard: Tensor, link: Link | None) -> None:
    count_write(shard)
    if isinstance(link, Mirror):
        link.write_back()


def ensure_reduced(tensor: DistTensor) -> DistTensor:
    """Make the shard hold the tensor's current, complete values. It may communicate."""
    link = tensor._link
    if link is not None:
        if isinstance(link, PartialLink) and link.values is not None:
            with provenance.carrying(tensor):
                link.resolve()
        link.update(tensor)
    return tensor
