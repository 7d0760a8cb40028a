"""The methods of DistTensor that dispatch or communicate. They are bound here, so that the class imports neither."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise._autograd import gradients, node_hooks
from shardwise._autograd.backward import backward_from_scalar
from shardwise._comm import observer
from shardwise._dispatch import below_autograd, dispatch
from shardwise._tensor import memory, values
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import ensure_reduced


def _clear_grad(tensor: DistTensor) -> None:
    gradients.set_grad(tensor, None)


class _Methods(DistTensor):
    """Never instantiated: `bind` hands its members to DistTensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.dispatch(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return below_autograd.run_below_autograd(func, args, kwargs or {})

    def full(self) -> Tensor:
        """The full tensor, as a plain one.

        It communicates unless the tensor is replicated, so all ranks of its mesh call it.

        Returns:
            A differentiable copy.

        Raises:
            RuntimeError: on a rank outside the mesh.

        Examples:
            >>> x = sw.shard_tensor(torch.arange(4.0), sw.init_mesh(dp=2), ["dp"])
            >>> x.full().tolist()
            [0.0, 1.0, 2.0, 3.0]
        """
        return values.full(self, "full()")

    def __repr__(self) -> str:  # type: ignore[override]
        notes = [repr(self._layout), str(self.dtype), repr(self.process_mesh)]
        notes += [] if self._local.is_cpu else [f"device='{self.device}'"]
        notes += ["requires_grad=True"] if self.requires_grad else []
        return f"DistTensor({', '.join([*values.preview(self), *notes])})"

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and args[0] is self._spec.dtype and not kwargs:
            return self
        return dispatch.dispatch(Tensor.to, (self, *args), kwargs)

    def contiguous(self, *args: Any, **kwargs: Any) -> Any:
        if self._spec.is_contiguous and not (args or kwargs):
            return self
        return dispatch.dispatch(Tensor.contiguous, (self, *args), kwargs)

    grad_fn = property(node_hooks.grad_fn_of)
    grad = _grad = property(gradients.get_grad, gradients.set_grad, _clear_grad)

    def backward(
        self, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
    ) -> None:
        if gradient is None and inputs is None and not (self._spec.shape or self._link or observer.active):
            return backward_from_scalar(self, retain_graph, create_graph)
        torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        return gradients.register_hook(self, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        return gradients.register_post_accumulate_grad_hook(self, hook)

    @property
    def data(self) -> DistTensor:
        return self._alias(self._local.data)

    @data.setter
    def data(self, value: Tensor) -> None:
        memory.set_data(self, value)

    def share_buffer_to(self, other: Tensor) -> None:
        """Make `other` use this tensor's memory and layout.

        It communicates only to reduce a partial sum, or to reshard the gradient of `other`.

        Args:
            other: a tensor of the same shape and dtype. It may be plain if this one is replicated.

        Raises:
            ValueError: if `other` does not fit.

        Examples:
            >>> x = sw.shard_tensor(torch.arange(4.0), sw.init_mesh(dp=2), ["dp"])
            >>> y = torch.zeros_like(x)
            >>> x.share_buffer_to(y)
            >>> y.tolist()
            [0.0, 1.0, 2.0, 3.0]
        """
        memory.share_buffer(self, other)

    def is_shared_buffer_with(self, other: Tensor) -> bool:
        """Whether both tensors use one storage. It does not communicate.

        Args:
            other: a plain or distributed tensor.

        Returns:
            True also for a view, even one that had to be resharded.

        Examples:
            >>> x = sw.shard_tensor(torch.arange(4.0), sw.init_mesh(dp=2), ["dp"])
            >>> x.is_shared_buffer_with(x[3]), x.is_shared_buffer_with(x.clone())
            (True, False)
        """
        return memory.is_shared(self, other)

    def uva(self, device_id: int = 0) -> DistTensor:
        """Pin this rank's CPU shard and map it into a GPU's address space, so that CUDA kernels read it with no copy.

        It works in place, and communicates only to reduce a partial sum.

        Args:
            device_id: the index of the GPU.

        Returns:
            The tensor itself, now on that GPU.

        Raises:
            RuntimeError: if the tensor is not on the CPU, or there is no such GPU.

        Examples:
            >>> table = sw.shard_tensor(torch.ones(4, 2), sw.init_mesh(dp=2), ["dp", None], device="cpu")
            >>> table.uva().is_cuda  # doctest: +SKIP
            True
        """
        memory.map_to_gpu(self, device_id)
        return self

    def __copy__(self) -> DistTensor:
        return memory.twin(self, self._local.detach().requires_grad_(self.requires_grad), self._link)

    def __deepcopy__(self, memo: dict[int, Any]) -> DistTensor:
        return memory.deep_copy(ensure_reduced(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return values.full_for_saving(self).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return values.read(self, "tolist()").tolist()

    def item(self) -> Any:
        return values.read_scalar(self, "item()").item()

    def numpy(self, *, force: bool = False) -> Any:
        """The full tensor, as an array. It communicates unless the tensor is replicated.

        Args:
            force: as for a plain tensor, whether to detach it and copy it to the CPU first.

        Returns:
            The tensor's own memory if it is replicated. Otherwise a copy, read-only so that no write is lost.

        Raises:
            RuntimeError: on a rank outside the mesh, and where a plain tensor's method does.

        Examples:
            >>> x = sw.shard_tensor(torch.arange(4.0), sw.init_mesh(dp=2), ["dp"])
            >>> x.numpy(force=True).tolist()
            [0.0, 1.0, 2.0, 3.0]
        """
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


def bind() -> None:
    for name, member in vars(_Methods).items():
        if name not in ("__module__", "__doc__"):
            setattr(DistTensor, name, member)
    for name in _HOT_METHODS.split():
        setattr(DistTensor, name, _bound(getattr(Tensor, name)))
    for name in ("add", "mul"):
        setattr(DistTensor, f"__r{name}__", _reflected(getattr(Tensor, f"__r{name}__"), getattr(Tensor, f"__{name}__")))
