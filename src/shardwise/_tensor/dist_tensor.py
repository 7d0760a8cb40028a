"""The DistTensor class: its data and metadata. `_dispatch/methods.py` binds the methods that do work."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm.lineage import Lineage
from shardwise._comm.mesh import ProcessMesh, mesh_of
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.placements import Placement
from shardwise._tensor.dist_attr import DistAttr, dist_attr_of
from shardwise._tensor.reshard import Reshard
from shardwise._tensor.spec import Spec

_make_wrapper, _STRIDED = _internals.make_wrapper, torch.strided


class Link:
    """State that a tensor and its views share beyond their shard. Most tensors have none; see `links.py`."""

    is_partial = False
    holds_values = False  # whether the shard is the tensor's own memory, and complete
    # Set where the shard is not in its layout until `update`. It plans the calls of such tensors, as `make_plan` does.
    planner: Callable[..., Any] | None = None

    def update(self, tensor: DistTensor) -> None:
        """Bring the tensor's shard and spec up to date. Only a link that is not partial may communicate."""

    def history(self, shard: Tensor) -> Tensor:
        """The tensor whose `grad_fn` and `requires_grad` count as those of `shard`."""
        return shard

    def reshard_directly(self, shard: Tensor, reshard: Reshard) -> Tensor | None:
        """`reshard(shard)`, if the link knows a shorter way for its gradient."""
        return None


class Made:
    """While `tensors` is a list, every new DistTensor is noted in it, with its mesh."""

    tensors: list[tuple[weakref.ref[DistTensor], Grid]] | None = None


def wrap(shard: Tensor, spec: Spec, link: Link | None = None) -> DistTensor:
    tensor: DistTensor = _make_wrapper(
        DistTensor, spec.shape, spec.odd_strides, spec.odd_offset, None, spec.dtype, _STRIDED, shard.device
    )
    tensor._local = shard
    tensor._spec = spec
    if link is not None:
        tensor._link = link
    if Made.tensors is not None:
        Made.tensors.append((weakref.ref(tensor), spec.layout.grid))
    return tensor


def local_of(tensor: Tensor) -> Tensor:
    return tensor._local if type(tensor) is DistTensor else tensor


def _forwarded(path: str) -> Any:
    return property(operator.attrgetter(path))


class DistTensor(Tensor):
    """A tensor whose shards lie on the ranks of a mesh. It has the global shape, and acts as on one device.

    Make one with `shard_tensor`, `from_local` or `reshard`. Ops communicate where their operands' layouts require it,
    so all ranks must run the same ops on it. Reading its metadata, or `local()`, does not.

    Attributes:
        process_mesh: the mesh that it lies on.
        placements: a `Shard`, `Replicate` or `Partial` for each mesh dim.
        dist_attr: the mesh and the layout, as a `DistAttr`.

    Raises:
        TypeError: if the class itself is called.

    Examples:
        >>> x = sw.shard_tensor(torch.arange(4.0), sw.init_mesh(dp=2), ["dp"])
        >>> x.shape, x.local().shape
        (torch.Size([4]), torch.Size([2]))
        >>> (2 * x).full().tolist()
        [0.0, 2.0, 4.0, 6.0]
    """

    _local: Tensor  # carries the autograd graph; the wrapper itself has no storage and no history
    _spec: Spec
    _link: Link | None = None
    _lineage: Lineage | None = None
    _resharded: Any = None
    _wrapped_grad: DistTensor | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> DistTensor:
        raise TypeError("make a DistTensor with shardwise.shard_tensor, from_local or reshard")

    def _become(self, other: DistTensor) -> None:
        """Take over another tensor's shard and metadata, and stay the same object."""
        _internals.replace_metadata(self, other)
        self._local, self._spec, self._link, self._resharded = other._local, other._spec, other._link, None

    # ---- layout

    @property
    def _layout(self) -> Layout:
        if self._link is not None and self._link.is_partial:
            self._link.update(self)
        return self._spec.layout

    @property
    def process_mesh(self) -> ProcessMesh:
        return mesh_of(self._spec.layout.grid)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One for each mesh dim."""
        return self._layout.placements

    @property
    def dist_attr(self) -> DistAttr:
        return dist_attr_of(self._spec.layout)

    if TYPE_CHECKING:

        def full(self) -> Tensor: ...
        def share_buffer_to(self, other: Tensor) -> None: ...
        def is_shared_buffer_with(self, other: Tensor) -> bool: ...
        def uva(self, device_id: int = 0) -> DistTensor: ...

    def local(self) -> Tensor:
        """This rank's shard.

        It communicates only for a view that had to be resharded, if its base has been written since.

        Returns:
            The shard itself, with its history. A term of a partial sum, or the shard of such a view, is given as a
            copy. On a rank outside the mesh it has no values.

        Examples:
            >>> x = sw.shard_tensor(torch.arange(4.0), sw.init_mesh(dp=2), ["dp"])
            >>> x.local().tolist() == [2 * sw.rank(), 2 * sw.rank() + 1]
            True
        """
        if self._link is not None:
            self._link.update(self)
        return self._local if self._link is None or self._link.holds_values else self._local.clone()

    # ---- metadata, which never communicates

    shape = _forwarded("_spec.shape")
    dtype = _forwarded("_spec.dtype")
    device = _forwarded("_local.device")
    ndim = _forwarded("_local.ndim")
    is_cuda = _forwarded("_local.is_cuda")
    is_meta = _forwarded("_local.is_meta")
    is_sparse = _forwarded("_local.is_sparse")
    is_nested = _forwarded("_local.is_nested")
    layout = _forwarded("_local.layout")
    _version = _forwarded("_local._version")

    def dim(self) -> int:
        return len(self._spec.shape)

    def size(self, dim: Any = None) -> Any:
        shape = self._spec.shape
        if dim is None:
            return shape
        return shape[dim] if type(dim) is int and -len(shape) <= dim < len(shape) else super().size(dim)

    def numel(self) -> int:
        return self._spec.shape.numel()

    def get_strides(self) -> tuple[int, ...]:
        """The strides of this rank's shard. It does not communicate.

        Returns:
            A stride for each dim. `stride()` gives those of the tensor on one device.

        Examples:
            >>> x = sw.shard_tensor(torch.ones(3, 4), sw.init_mesh(tp=2), [None, "tp"])
            >>> x.get_strides(), x.stride()
            ((2, 1), (4, 1))
        """
        return self._local.stride()

    # ---- autograd

    @property
    def _history(self) -> Tensor:
        return self._local if self._link is None else self._link.history(self._local)

    is_leaf = _forwarded("_history.is_leaf")

    @property
    def requires_grad(self) -> bool:
        return (self._local if self._link is None else self._history).requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._shard_in_layout().requires_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> DistTensor:
        self._shard_in_layout().requires_grad_(requires_grad)
        return self

    def detach(self) -> DistTensor:
        return self._alias(self._local.detach())

    def _alias(self, shard: Tensor) -> DistTensor:
        if self._lineage is None:
            self._lineage = Lineage()
        alias = wrap(shard, self._spec, self._link)
        alias._lineage = self._lineage
        return alias

    def detach_(self) -> DistTensor:
        self._local.detach_()
        self._resharded = None
        return self

    def retain_grad(self) -> None:
        self._shard_in_layout().retain_grad()

    def _shard_in_layout(self) -> Tensor:
        """For what gives the shard a `.grad`, which is read as lying in the layout."""
        if self._link is not None and self._link.planner is not None:
            self._link.update(self)
        return self._history if self.is_leaf else self._local

    def __len__(self) -> int:
        if not self._spec.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self._spec.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))
