"""Above autograd: tensors on `meta` pass for tensors on the rank's device, so code takes the path of a real run."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise import _internals
from shardwise._comm import world
from shardwise._internals import subclasses_are_asked
from shardwise._tensor import dist_tensor
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tools.dry_run import device_habits
from shardwise._tools.dry_run.kernels import (
    LARGEST_REAL_BYTES,
    META,
    OVERFLOW_CHECK,
    Kernels,
    NoValues,
    aimed_at_meta,
    op_of,
)
from shardwise._tools.dry_run.memory_tracker import PACKING, PLANNING, has_memory
from shardwise._utils import generators, scopes
from shardwise._utils.patching import patched
from shardwise._utils.trees import leaves, map_leaves

_QUESTIONS = {"device", "is_cpu", "is_cuda", "is_meta"}
_READS = {"tolist", "numpy", "__array__"}


@contextlib.contextmanager
def faked(kernels: Kernels) -> Iterator[None]:
    """Code inside can mix tensors on `meta` with real ones. Only what depends on the former loses its values."""
    device = FakeDevice(kernels)
    foreach, listing = sys.modules["torch.utils._foreach_utils"], "_get_foreach_kernels_supported_devices"
    devices = [*getattr(foreach, listing)(), "meta"]
    scaler = torch.amp.GradScaler
    with (
        patched(foreach, listing, lambda: devices),  # gradient clipping asks it
        patched(scaler, "step", scopes.inside(OVERFLOW_CHECK)(scaler.step)),
        # These make tensors that must lie where another truly does, or compare devices.
        patched(_internals, "make_wrapper", device.make_wrapper),
        patched(dist_tensor, "_make_wrapper", device.make_wrapper),
        # What stands for another rank's shard takes no memory.
        patched(_internals, "fake_empty", scopes.inside(PLANNING)(_unseen(_internals.fake_empty))),
        _internals.checkpoints_compare_with(_unseen),
        kernels,
        device,
    ):
        yield


def _unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _internals.without_torch_function():
            return function(*args)

    return call


class _Forget(torch.autograd.Function):
    """A real tensor joins those on `meta`. The engine insists that its gradient lies on its own device."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels, ctx.device = kernels, tensor.device
        return tensor.to(META)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        unknown = torch.full((), math.nan, dtype=gradient.dtype, device=ctx.device)
        ctx.kernels.spoil([unknown])
        return unknown.expand(gradient.shape), None


class FakeDevice(TorchFunctionMode):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._tracker, self._make_wrapper = kernels, kernels.tracker, _internals.make_wrapper
        # By its identity, a call that names this device is known to mean "where that tensor on meta lies".
        self._claimed = world.device()
        self._opened: object = None

    def make_wrapper(self, *args: Any, **kwargs: Any) -> Any:
        """torch shows this call to no mode."""
        args, kwargs = map_leaves(torch.device, lambda each: META if each is self._claimed else each, (args, kwargs))
        return self._make_wrapper(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        own = kwargs.get("generator")
        if own is not None and not self._tracker.in_ops and own not in generators.defaults().values():
            self._kernels.own_generators.setdefault(own, own.get_state())
        if DistTensor in types:
            # Declining, unlike calling, leaves this mode on for the calls on the shards.
            return NotImplemented if subclasses_are_asked() else func(*args, **kwargs)
        op = op_of(func)
        if op.title in _QUESTIONS:
            return self._answer(op.title, func(*args), args[0])
        if func == Tensor.data.__set__ and has_memory(args[0]) and has_memory(args[1]):  # type: ignore[attr-defined]
            return func(args[0], self._kernels.beside(args[0], args[1]))
        if getattr(func, "__name__", "") in ("__get__", "__set__", "__repr__"):
            return func(*args, **kwargs)
        tensors = list(filter(has_memory, leaves(Tensor, (args, kwargs))))
        if inspect.isfunction(func):
            if func.__module__.startswith("torch.distributed."):
                return self._collective(func, args, kwargs, tensors)
            if op.title not in _READS and self._opened != (func, _internals.current_graph_task()):
                return self._open(func, args, kwargs)
        if op.title in _READS and tensors and self._kernels.is_unknown(tensors[0]):
            return func(_not_numbers(tensors[0], op.title), *args[1:], **kwargs)
        if op.title == "pin_memory":
            return args[0]
        if any(tensor.is_meta for tensor in tensors):
            return self._on_meta(func, args, kwargs, tensors)
        if kwargs.get("device") is None or (op.title == "to" and tensors):
            return func(*args, **kwargs)
        return self._factory(func, args, kwargs)

    def _answer(self, question: str, truth: Any, tensor: Tensor) -> Any:
        if not (has_memory(tensor) and tensor.is_meta) or self._tracker.of(tensor).kind is PLANNING:
            return truth
        if question == "is_meta":
            # Placing a model skips what is on `meta`, as it should, and checks of indices do. A step must skip nothing.
            return not (self._tracker.has_begun and tensor.is_floating_point())
        return self._claimed if question == "device" else question == f"is_{self._claimed.type}"

    def _open(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """torch turns a mode off for the body of a function that it has shown to it, even for all of `backward`."""
        outer, self._opened = self._opened, (func, _internals.current_graph_task())
        try:
            with self:
                return _internals.run_body(func, Tensor, args, kwargs)
        finally:
            self._opened = outer

    def _collective(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """torch has no collectives for `meta`."""
        if any(tensor.is_meta for tensor in tensors):
            self._kernels.spoil(tensors)
            return _Done() if kwargs.get("async_op") else None
        return func(*args, **kwargs)

    def _factory(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_ours = self._tracker.in_ops > 0 or PACKING in scopes.current()
        if kwargs["device"] is self._claimed:
            hollow = func(*args, **{**kwargs, "device": META})
            # Masks and positions keep their values, as models branch on them.
            is_mask = not hollow.is_floating_point() or func is torch.ones
            if is_ours or not is_mask or hollow.nbytes > LARGEST_REAL_BYTES:
                return hollow
            self._tracker.label([hollow], PLANNING)
        result = func(*args, **kwargs)
        if kwargs["device"] == "meta" and is_ours:
            self._tracker.label(leaves(Tensor, result), PLANNING)
        return result

    def _on_meta(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        op = op_of(func)
        if op.title in ("cpu", "cuda"):
            return args[0]
        if op.title == "to" and args[0].is_meta:
            args, kwargs = aimed_at_meta(op, args, kwargs)
        if torch.is_grad_enabled() and any(t.requires_grad and not t.is_meta for t in tensors):
            args, kwargs = map_leaves(Tensor, self._joined, (args, kwargs))
        return device_habits.run(op, args, kwargs, self._claimed)

    def _joined(self, tensor: Tensor) -> Tensor:
        if has_memory(tensor) and tensor.requires_grad and not tensor.is_meta:
            tensor = _internals.native_apply(_Forget)(tensor, self._kernels)
        return tensor


class _Done:
    def wait(self, timeout: object = None) -> bool:
        return True


def _not_numbers(tensor: Tensor, what: str) -> Tensor:
    if not tensor.is_floating_point():
        raise NoValues(what)
    return torch.full((), math.nan, dtype=tensor.dtype, device="cpu").expand(tensor.shape)
