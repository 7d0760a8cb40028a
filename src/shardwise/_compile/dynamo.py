"""Changes to Dynamo, after which it takes a DistTensor for a plain tensor of the global shape.

Guards, graph breaks and Python's side effects thus stay as on one device. Code that asks for more than a plain tensor
has, such as a layout, breaks the graph. Dynamo takes seconds to import, so each function imports what it needs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule

from shardwise import _internals
from shardwise._compile import segments
from shardwise._rules import table
from shardwise._tensor import create, tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import callsite

GETATTR = "var_getattr" if torch.__version__ < (2, 14) else "tp_getattro_impl"  # type: ignore[operator]
_OWN_NAMES = frozenset(dir(DistTensor)) - frozenset(dir(Tensor)) | {"_local", "_spec"}


def _graph_break(what: str) -> NoReturn:
    from torch._dynamo import exc

    exc.unimplemented(
        gb_type="shardwise: code that depends on layouts",
        context=what,
        explanation=f"{what} runs eagerly, since the captured graph is that of one device.",
        hints=["Move it out of the compiled function, or leave out fullgraph=True."],
    )


def _is_distributed(tx: Any) -> bool:
    return bool(getattr(tx.output, "shardwise_is_distributed", False))


# ---- tensors


def wrap_value(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    from torch._dynamo import guards, source, variables

    if type(value) is DistTensor:
        builder.install_guards(guards.GuardBuilder.TYPE_MATCH)
        for path in _ways_to_requires_grad(value):
            flag = functools.reduce(source.AttrSource, path.split("."), builder.source)
            guards.install_guard(flag.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
        builder.tx.output.shardwise_is_distributed = True
        return builder.wrap_tensor(value)
    if isinstance(value, dict) and hasattr(type(value), "compiles_as_a_dict"):  # a module's parameters under ZeRO 3
        return original(builder, dict.copy(value))
    if value is DistTensor:
        _graph_break("Asking whether a tensor is a DistTensor")
    if value is create.reshard or value is create.shard_tensor:
        builder.install_guards(guards.GuardBuilder.CLOSURE_MATCH)
        return _layout_verb()(value, source=builder.source)
    kernel = vars(value).get("shardwise_kernel") if type(value) is type(wrap_value) else None
    if kernel is not None and (_internals.operator_name(kernel) or builder.tx.one_graph):
        return variables.VariableTracker.build(
            builder.tx, kernel, source.AttrSource(builder.source, "shardwise_kernel")
        )
    return original(builder, value)


def _ways_to_requires_grad(tensor: DistTensor) -> list[str]:
    """The attributes to guard on. The property itself costs calls of Python, for each weight in each step."""
    if isinstance(tensor._link, tracing.GatheredLink) and vars(tensor).get("_is_param"):
        return ["_is_param", "_link.shard.requires_grad"]
    return ["_local.requires_grad" if tensor._link is None else "requires_grad"]


def subclass_type(original: Callable[..., Any], value: Any) -> Any:
    return None if type(value) is DistTensor else original(value)


def _has_sharded_gradient(value: Any) -> bool:
    """Under ZeRO 2 a plain parameter has one, whose memory torch would ask for."""
    return type(value) is torch.nn.Parameter and type(value.grad) is DistTensor


def make_fake(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    is_sharded = type(value) is DistTensor or _has_sharded_gradient(value)
    return original(_as_on_one_device(value) if is_sharded else value, *args, **kwargs)


def _as_on_one_device(tensor: Tensor) -> Tensor:
    """It takes no memory."""
    with _internals.without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad():
        fake = _internals.fake_empty(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        fake.requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            vars(fake)["_is_param"] = True
        return fake if tensor.is_leaf else _internals.with_history(fake)


def read_attribute(original: Callable[..., Any], variable: Any, tx: Any, name: str) -> Any:
    if name == "full" and _is_distributed(tx):
        from torch._dynamo import variables

        return variables.GetAttrVariable(variable, name)
    if name in _OWN_NAMES and _is_distributed(tx):
        _graph_break(f"DistTensor.{name}")
    return original(variable, tx, name)


def has_attribute(original: Callable[..., Any], variable: Any, tx: Any, name: str) -> Any:
    if name in _OWN_NAMES and _is_distributed(tx):
        _graph_break(f"hasattr(tensor, {name!r})")
    return original(variable, tx, name)


def call_method(original: Callable[..., Any], variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "full" and not args and not kwargs and _is_distributed(tx):
        return _add_node(tx, lambda tensor: tensor.full(), variable)
    return original(variable, tx, name, args, kwargs)


def gradient_source(_original: Any) -> Any:
    """torch's own guard reads `.grad` in C++, where a DistTensor has none."""
    from torch._dynamo import source

    return source.AttrSource


def apply_function(original: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Tracing through a Function loses its rule, and its kernels might gather."""
    if variable.fn_cls.apply in table.entries and not tx.one_graph:
        for value in (*args, *kwargs.values()):
            value.realize()
        if _is_distributed(tx):
            _graph_break(f"{variable.fn_cls.__name__}.apply, which has a rule,")
    return original(variable, tx, args, kwargs)


# ---- reshard and shard_tensor


def _add_node(tx: Any, change_layout: Callable[[Any], Tensor], operand: Any) -> Any:
    """To Dynamo, a change of layout is a copy."""
    from torch._dynamo.variables import builder

    def with_layout(tensor: Tensor) -> Tensor:
        is_example = isinstance(tensor, _internals.FakeTensor)
        return tensor.clone() if is_example else change_layout(tensor)

    tx.output.shardwise_is_distributed = True
    return builder.wrap_fx_proxy(tx, tx.output.create_proxy("call_function", with_layout, (operand.as_proxy(),), {}))


@functools.cache
def _layout_verb() -> Any:
    from torch._dynamo import variables

    def constant(variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.BaseListVariable):
            return variable.python_type()(map(constant, variable.items))
        if not isinstance(variable, variables.UserDefinedObjectVariable):
            return variable.as_python_constant()
        if variable.source is None and dataclasses.is_dataclass(variable.value):  # as `Shard(0)`, made in the function
            tx = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
            names = [field.name for field in dataclasses.fields(variable.value)]
            return variable.python_type()(**{name: constant(getattr(variable, GETATTR)(tx, name)) for name in names})
        return variable.guard_as_python_constant()

    class LayoutVerb(variables.SkipFunctionVariable):
        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            verb = self.value
            if not args or not isinstance(args[0].realize(), variables.TensorVariable):
                _graph_break(f"shardwise.{verb.__name__} of anything but a tensor")
            example = args[0].as_proxy().node.meta["example_value"]
            makes_a_leaf = verb is create.shard_tensor and example.requires_grad and example.is_leaf
            if makes_a_leaf or kwargs.keys() - {"mesh", "layout"}:
                _graph_break("shardwise.shard_tensor with options, or of a leaf that requires grad,")
            try:
                rest, named = list(map(constant, args[1:])), {name: constant(value) for name, value in kwargs.items()}
            except NotImplementedError:
                _graph_break(f"shardwise.{verb.__name__} with a mesh or a layout that is no constant")
            return _add_node(tx, lambda tensor: verb(tensor, *rest, **named), args[0])

    return LayoutVerb


# ---- frames and graphs


def check_file(original: Callable[..., Any], filename: str | None, is_inlined_call: bool = False) -> Any:
    """Our own functions may be part of a graph, but none starts one."""
    found = original(filename, is_inlined_call)
    if not is_inlined_call and filename is not None and filename.startswith(callsite.PACKAGE):
        return dataclasses.replace(found, skipped=True, reason="it is part of shardwise")
    return found


def guard_no_hooks(_original: Callable[..., Any], builder: Any, guard: Any) -> None:
    """Dynamo would not notice a module's first hook. But models of one class may differ only in their plans' hooks."""
    builder.SEQUENCE_LENGTH(guard)


def call_backend(original: Callable[..., Any], output: Any, module: GraphModule, examples: list[Any]) -> Any:
    if not (getattr(output, "shardwise_is_distributed", False) or any(map(_has_sharded_gradient, examples))):
        return original(output, module, examples)
    return segments.Graph(module, output.compiler_fn).__call__
