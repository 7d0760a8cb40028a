"""The bridge for `torch.autograd.Function`: its node joins the shards' graph, and its code sees global tensors."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd.gradients import wrap_gradient
from shardwise._autograd.node_hooks import as_node_takes, describe, global_gradients
from shardwise._comm import observer
from shardwise._dispatch import dispatch
from shardwise._rules import table
from shardwise._tensor import pipeline_hooks
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import Mirror, ensure_reduced
from shardwise._tensor.spec import Spec

Function = type[torch.autograd.Function]
_NODE = _internals.FunctionBase


@dataclasses.dataclass
class _Crossing:
    """One call on its way through torch, which sees only the shards."""

    args: Sequence[Any]
    outputs: Sequence[Any] = ()


class _Current(threading.local):
    crossing: _Crossing | None = None


_current = _Current()


def apply(function: Function, *args: Any, **kwargs: Any) -> Any:
    if DistTensor in map(type, args):
        if function.apply in table.entries:
            return dispatch.dispatch(function.apply, args, kwargs)
        return _cross(
            function, args if pipeline_hooks.current is None else pipeline_hooks.current.for_function(args), kwargs
        )
    if observer.active and function.apply in table.entries:
        result = observer.run_plain(function.apply, _internals.native_apply(function), args, kwargs)
    else:
        result = _internals.native_apply(function)(*args, **kwargs)
    if type(result) is tuple and DistTensor in map(type, result):
        return _join_late(result)
    return _join_late((result,))[0] if type(result) is DistTensor else result


def _specs(values: Sequence[Any]) -> list[Spec | None]:
    return [ensure_reduced(value)._spec if type(value) is DistTensor else None for value in values]


def _cross(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    bridge = vars(function).get("_shardwise_bridge") or _make_bridge(function)
    _specs(args)
    crossing = _current.crossing = _Crossing(args)
    result = _internals.native_apply(bridge)(*map(local_of, args), **kwargs)

    def as_global(shard: Any, output: Any) -> Any:
        if type(output) is not DistTensor:
            return shard
        link = output._link
        if any(output is arg for arg in args) and shard is output._local:  # changed in place
            if isinstance(link, Mirror):
                link.write_back()
            return output
        # torch forbids writes to a view made inside a Function once it has a history.
        return wrap(shard, output._spec, None if shard.requires_grad else link)

    if type(result) is tuple:
        return tuple(map(as_global, result, crossing.outputs))
    return as_global(result, crossing.outputs[0])


def _make_bridge(function: Function) -> Any:
    def forward(ctx: Any, *shards: Any, **kwargs: Any) -> Any:
        crossing, _current.crossing = _current.crossing, None
        assert crossing is not None
        ctx._input_specs = _specs(crossing.args)
        ctx._input_shapes = [arg.shape if isinstance(arg, Tensor) else None for arg in crossing.args]
        if _internals.has_setup_context(function):
            result = function.forward(*crossing.args, **kwargs)
            function.setup_context(ctx, (*crossing.args, *kwargs.values()), result)
        else:
            result = function.forward(ctx, *crossing.args, **kwargs)
        crossing.outputs = result if isinstance(result, tuple) else (result,)
        ctx._output_specs = _specs(crossing.outputs)
        of_tensors = [spec for spec, shape in zip(ctx._input_specs, ctx._input_shapes) if shape is not None]
        describe(ctx, of_tensors, ctx._output_specs)
        return tuple(map(local_of, result)) if isinstance(result, tuple) else local_of(result)

    def backward(ctx: Any, *shards: Any) -> Any:
        has_vjp = function.vjp is not torch.autograd.Function.vjp
        found = (function.vjp if has_vjp else function.backward)(ctx, *global_gradients(shards, ctx._output_specs))
        gradients = found if isinstance(found, tuple) else (found,)
        if len(gradients) < len(ctx._input_specs):
            return gradients  # torch reports the count
        needed = zip(gradients, ctx._input_specs, ctx._input_shapes, ctx.needs_input_grad)
        local = [as_node_takes(g, spec, shape) if is_needed else None for g, spec, shape, is_needed in needed]
        return *local, *gradients[len(local) :]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    bridge = type(function.__name__, (torch.autograd.Function,), methods)
    for name, method in vars(_GlobalNode).items():
        if not name.startswith("__"):
            setattr(_internals.node_class_of(bridge), name, method)
    function._shardwise_bridge = bridge  # type: ignore[attr-defined]
    return bridge


class _GlobalNode:
    """Methods for a bridge's `ctx`."""

    def save_for_backward(self: Any, *tensors: Any) -> None:
        self._saved_specs = _specs(tensors)
        self.to_save = tuple(map(local_of, tensors))

    @property
    def saved_tensors(self: Any) -> tuple[Any, ...]:
        shards = _NODE.saved_tensors.__get__(self)
        return tuple(b if s is None else wrap(b, s) for b, s in zip(shards, getattr(self, "_saved_specs", ())))

    def mark_dirty(self: Any, *tensors: Tensor) -> None:
        self.dirty_tensors = tuple(map(local_of, tensors))

    def mark_non_differentiable(self: Any, *tensors: Tensor) -> None:
        self.non_differentiable = tuple(map(local_of, tensors))


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DistTensor) -> Tensor:
        ctx.spec = tensor._spec
        return tensor._local.detach()

    @staticmethod
    def backward(ctx: Any, shard: Tensor) -> Tensor:
        return wrap_gradient(shard, ctx.spec)


def _join_late(outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Plain arguments gave distributed results, and torch has put the node on their wrappers. Lead it to the shards."""
    with _internals.without_subclass_dispatch():
        nodes = [_internals.TensorBase.grad_fn.__get__(o) if type(o) is DistTensor else None for o in outputs]
    for node in {node for node in nodes if node is not None}:
        node.register_hook(lambda inputs, _: tuple(as_node_takes(gradient, None) for gradient in inputs))
    unwrap = _internals.native_apply(_Unwrap)
    return tuple(o if node is None else wrap(unwrap(ensure_reduced(o)), o._spec) for o, node in zip(outputs, nodes))
