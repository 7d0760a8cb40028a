"""The DistTensor class. Its methods hand on to the modules that do the work."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise import _internals
from shardwise._comm import observer
from shardwise._comm.mesh import ProcessMesh, mesh_of
from shardwise._layout.layout import Layout
from shardwise._layout.placements import Placement
from shardwise._tensor import staging
from shardwise._tensor.dist_attr import DistAttr, dist_attr_of
from shardwise._tensor.links import Link, Mirror, Pending, settle
from shardwise._tensor.spec import Spec

_make_wrapper, _STRIDED = _internals.make_wrapper, torch.strided


def wrap(block: Tensor, spec: Spec, link: Link | None = None) -> DistTensor:
    tensor: DistTensor = _make_wrapper(
        DistTensor, spec.shape, spec.odd_strides, spec.odd_offset, None, spec.dtype, _STRIDED, block.device
    )
    tensor._local = block
    tensor._spec = spec
    if link is not None:
        tensor._link = link
    if staging.current is not None:
        staging.current.made.append((weakref.ref(tensor), spec.layout.grid))
    return tensor


def block_of(tensor: Tensor) -> Tensor:
    return tensor._local if type(tensor) is DistTensor else tensor


def _forwarded(path: str) -> Any:
    return property(operator.attrgetter(path))


class DistTensor(Tensor):
    """A tensor whose blocks lie on the ranks of a mesh. It has the global shape, and acts as on one device.

    Make one with `shard_tensor`, `from_local` or `reshard`. All ranks must run the same ops on it.
    """

    _local: Tensor  # carries the autograd graph; the wrapper itself has no storage and no history
    _spec: Spec
    _link: Link | None = None
    _moved: Any = None
    _wrapped_grad: DistTensor | None = None

    if not TYPE_CHECKING:
        __setattr__ = object.__setattr__  # not the slower one that guards plain tensors

    def __new__(cls, *args: Any, **kwargs: Any) -> DistTensor:
        raise TypeError("make a DistTensor with shardwise.shard_tensor, from_local or reshard")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.dispatch(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return bypasses.run_below_autograd(func, args, kwargs or {})

    def _become(self, other: DistTensor) -> None:
        """Take over another tensor's block and metadata, and stay the same object."""
        _internals.replace_metadata(self, other)
        self._local, self._spec, self._link, self._moved = other._local, other._spec, other._link, None

    # ---- layout

    @property
    def _layout(self) -> Layout:
        if isinstance(self._link, Pending):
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

    def full(self) -> Tensor:
        """A plain copy of the whole tensor. It is differentiable, and communicates unless the tensor is replicated."""
        return values.full(self, "full()")

    def local(self) -> Tensor:
        """This rank's block, itself and differentiable. On a rank outside the mesh it has no values.

        A term of a pending sum, or the block of a view that had to move, is given as a copy.
        """
        if self._link is not None:
            self._link.update(self)
        return self._local if self._link is None else self._local.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        notes = [repr(self._layout), str(self.dtype), repr(self.process_mesh)]
        notes += [] if self._local.is_cpu else [f"device='{self.device}'"]
        notes += ["requires_grad=True"] if self.requires_grad else []
        return f"DistTensor({', '.join([*values.preview(self), *notes])})"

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

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and args[0] is self._spec.dtype and not kwargs:
            return self
        return dispatch.dispatch(Tensor.to, (self, *args), kwargs)

    def contiguous(self, *args: Any, **kwargs: Any) -> Any:
        if self._spec.is_contiguous and not (args or kwargs):
            return self
        return dispatch.dispatch(Tensor.contiguous, (self, *args), kwargs)

    def get_strides(self) -> tuple[int, ...]:
        """The strides of this rank's block. `stride()` gives those of the tensor on one device."""
        return self._local.stride()

    # ---- autograd

    @property
    def _history(self) -> Tensor:
        # Asking a stale copy would make torch rebuild its history too early.
        link = self._link
        return link.base if isinstance(link, Mirror) and link.history_is_stale else self._local

    grad_fn = _forwarded("_history.grad_fn")
    is_leaf = _forwarded("_history.is_leaf")

    @property
    def requires_grad(self) -> bool:
        return (self._local if self._link is None else self._history).requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._local.requires_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> DistTensor:
        self._local.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Tensor | None:
        return gradients.get_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        gradients.set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        gradients.set_grad(self, None)

    _grad = grad

    def detach(self) -> DistTensor:
        return wrap(self._local.detach(), self._spec, self._link)

    def detach_(self) -> DistTensor:
        self._local.detach_()
        self._moved = None
        return self

    def retain_grad(self) -> None:
        self._local.retain_grad()

    def backward(
        self, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
    ) -> None:
        if gradient is None and inputs is None and not (self._spec.shape or self._link or observer.active):
            return torch.autograd.backward(self._local, None, retain_graph, create_graph)  # every rank has the scalar
        torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        return gradients.register_hook(self, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        return gradients.register_post_accumulate_grad_hook(self, hook)

    # ---- memory

    @property
    def data(self) -> DistTensor:
        return wrap(self._local.data, self._spec, self._link)

    @data.setter
    def data(self, value: Tensor) -> None:
        memory.set_data(self, value)

    def share_buffer_to(self, other: Tensor) -> None:
        """Make `other`, of the same shape and dtype, use this tensor's memory and layout."""
        memory.share_buffer(self, other)

    def is_shared_buffer_with(self, other: Tensor) -> bool:
        return memory.is_shared(self, other)

    def uva(self, device_id: int = 0) -> DistTensor:
        """In place: pin this rank's CPU block and map it into a GPU's address space, so that CUDA kernels read it."""
        memory.map_to_gpu(self, device_id)
        return self

    def __copy__(self) -> DistTensor:
        return memory.twin(self, self._local.detach().requires_grad_(self.requires_grad), self._link)

    def __deepcopy__(self, memo: dict[int, Any]) -> DistTensor:
        return memory.deep_copy(settle(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return values.whole_for_saving(self).__reduce_ex__(protocol)

    # ---- values as Python objects; these communicate unless the tensor is replicated

    def tolist(self) -> Any:
        return values.read(self, "tolist()").tolist()

    def item(self) -> Any:
        return values.read_scalar(self, "item()").item()

    def numpy(self, *, force: bool = False) -> Any:
        """The whole tensor. Unless it is replicated the array is a copy, and read-only so that no write is lost."""
        return values.as_array(self, force)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array if dtype is None and not copy else array.astype(dtype or array.dtype, copy=bool(copy))

    def __bool__(self) -> bool:
        return bool(values.read_scalar(self, "bool()"))

    def __int__(self) -> int:
        return int(values.read_scalar(self, "int()"))

    def __float__(self) -> float:
        return float(values.read_scalar(self, "float()"))

    def __complex__(self) -> complex:
        return complex(values.read_scalar(self, "complex()"))

    def __index__(self) -> int:
        return operator.index(values.read_scalar(self, "an index"))

    def __format__(self, format_spec: str) -> str:
        if self.ndim or (not format_spec and not values.has_values(self)):
            return object.__format__(self, format_spec)
        return format(values.read(self, "formatting"), format_spec)

    def __len__(self) -> int:
        if not self._spec.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self._spec.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))


def _bound(func: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch.dispatch(func, args, kwargs)

    return functools.update_wrapper(method, func)


def _reflected(func: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """Python asks a subclass first for `plain * self` too, and the operands' order decides the result's strides."""

    def method(self: DistTensor, other: Any) -> Any:
        if isinstance(other, Tensor):
            return dispatch.dispatch(usual, (other, self), None)
        return dispatch.dispatch(func, (self, other), None)

    return functools.update_wrapper(method, func)


# Bound on the class, a method skips torch's search for overrides, which costs as much as a small op.
# Not `__getitem__`: it would make a 0-d tensor look like a sequence to `torch.tensor([x])`.
_HOT_METHODS = """
    __add__ __sub__ __mul__ __truediv__ __neg__ __matmul__ add add_ addcdiv_ addcmul_ chunk div
    expand flatten float lerp_ mean mul mul_ permute pow reshape rsqrt sqrt sum transpose unsqueeze view
"""
for _name in _HOT_METHODS.split():
    setattr(DistTensor, _name, _bound(getattr(Tensor, _name)))
for _name in ("add", "mul"):
    setattr(DistTensor, f"__r{_name}__", _reflected(getattr(Tensor, f"__r{_name}__"), getattr(Tensor, f"__{_name}__")))
_internals.allow_foreach(DistTensor)

from shardwise._tensor import bypasses, dispatch, gradients, memory, values  # noqa: E402 (they need the class)
