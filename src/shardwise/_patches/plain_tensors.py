"""`plain.data = x`, `plain.grad = x` and `Variable(x)` never ask `x`, and would act on its empty wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise import _internals
from shardwise._autograd import sharded_grad
from shardwise._tensor import assigned, convert
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import ensure_reduced


class _Attribute(property):
    """Reads natively. It has the name of torch's own descriptor, by which overrides know it."""

    __objclass__ = Tensor  # the compiler of torch 2.11 asks every attribute of Tensor, as it is imported

    def __init__(self, native: Any, assign: Callable[[Tensor, Any], None]) -> None:
        super().__init__(native.__get__, assign, native.__delete__)
        self.__name__ = native.__name__


def _tie(value: DistTensor, plain: Tensor, assignment: str) -> None:
    if not _internals.same_storage(value._local, plain):
        assigned.tie(ensure_reduced(value), plain, assignment)


def guard_data(native: Any) -> property:
    def assign(tensor: Tensor, value: Any) -> None:
        if type(value) is not DistTensor:
            native.__set__(tensor, value)
            return
        native.__set__(tensor, convert.as_plain(value))
        _tie(value, tensor, "plain.data = x")

    return _Attribute(native, assign)


def guard_grad(native: Any) -> property:
    def assign(tensor: Tensor, value: Any) -> None:
        if value is None:
            del tensor._grad  # the same attribute, at half the cost of a call
        elif type(value) is not DistTensor:
            native.__set__(tensor, value)
        elif not sharded_grad.keeps_sharded(tensor, value):
            native.__set__(tensor, plain := convert.as_plain(value))
            _tie(value, plain, "plain.grad = x")

    return _Attribute(native, assign)


def guard_variable(native: Any) -> Any:
    """The deprecated `Variable(x, requires_grad=True)` would set the flag on the wrapper, where nothing reads it."""

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        data = args[0] if args else kwargs.get("data")
        if type(data) is not DistTensor:
            return native(kind, *args, **kwargs)
        checked = native(kind, data._local, *args[1:], **{key: kwargs[key] for key in kwargs.keys() - {"data"}})
        return data.detach().requires_grad_(checked.requires_grad)

    return staticmethod(new)


def watch_storages(kind: Any) -> Any:
    """Only a finalizer can still read the memory: a weak reference is dead by the time that it calls back."""
    _internals.run_eagerly(assigned.take_last_samples)
    kind.__del__ = assigned.take_last_samples
    return kind
