"""Running the nodes of Dynamo's graph, on DistTensors whose shards are real or traced."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import map_arg
from torch.utils import checkpoint

from shardwise import _internals
from shardwise._ops.flex_attention import full_under_transform
from shardwise._tensor import tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils.trees import map_leaves

Values = dict[Node, Any]
_STARTS_A_TRANSFORM = ("_add_batch_dim", "_wrap_for_grad", "_make_dual")
_regions = itertools.count()


def last_uses(nodes: Sequence[Node], kept: Collection[Node]) -> list[list[Node]]:
    """For each node, the values that are dead once it has run."""
    last = {used: index for index, node in enumerate(nodes) for used in (node, *node.all_input_nodes)}
    dead: list[list[Node]] = [[] for _ in nodes]
    for node, index in last.items():
        if node not in kept:
            dead[index].append(node)
    return dead


def attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def run_node(node: Node, values: Values) -> Any:
    args: Any = map_arg(node.args, values.__getitem__)
    kwargs: Any = map_arg(node.kwargs, values.__getitem__)
    target: Any = node.target
    if _internals.transforms_are_active() and getattr(target, "__name__", "") not in _STARTS_A_TRANSFORM:
        args, kwargs = map_leaves(DistTensor, _as_constant, (args, kwargs))
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if node.op == "call_module":
        tracing.refuse("it calls a module")
        target = attribute(node)
    elif getattr(target, "__name__", "") == "_get_data_attr" and type(args[0]) is DistTensor:  # Dynamo's `x.data`
        return args[0].data
    elif target is Tensor.set_ and len(args) == 2 and type(args[0]) is DistTensor:  # Dynamo's form of `x.data = y`
        tracing.refuse("it replaces the memory of a tensor")
        args[0].data = args[1]
        return args[0]
    elif getattr(target, "__name__", "") == "tag_activation_checkpoint":
        return _checkpointed(*args)
    return target(*args, **kwargs)


def _as_constant(tensor: DistTensor) -> Tensor:
    """What a function under `vmap` captures, as a mask's does in `create_block_mask`. With a gradient it is refused."""
    return tensor if tensor.requires_grad and torch.is_grad_enabled() else full_under_transform(tensor)


def _checkpointed(body: GraphModule, *args: Any) -> Any:
    """torch's own form runs the body twice in a trace, and needs the same ops both times, which our caches prevent."""
    contexts = body.meta.get("_checkpoint_context_fn")
    if tracing.current is None:
        return checkpoint.checkpoint(
            body, *args, use_reentrant=False, context_fn=contexts or checkpoint.noop_context_fn
        )
    if get_proxy_mode() is None:
        return body(*args)
    recompute_all = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, lambda *_, **__: checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
    )
    tagging = (contexts or recompute_all)()[0]
    tagging.ac_graph_id = next(_regions)
    with traceback.preserve_node_meta(), tagging:
        return body(*args)


def may_draw(traced: Node) -> bool:
    """For a node of the rank's program. Attention is marked as random even without dropout."""
    op: Any = traced.args[1] if traced.target is torch.ops.higher_order.with_effects else traced.target
    if not isinstance(op, _internals.OpOverload):
        return isinstance(op, torch._ops.HigherOrderOperator)
    if op.namespace not in ("aten", "prims", "shardwise"):
        return True
    names = [argument.name for argument in op._schema.arguments]
    rate: Any = (dict(zip(names, traced.args)) | dict(traced.kwargs)).get("dropout_p", 0) if "dropout_p" in names else 1
    return torch.Tag.nondeterministic_seeded in op.tags and bool(rate)


def enclosing_region(nodes: Sequence[Node], cut: int) -> list[int]:
    """The indices of the nodes that enter and leave the contexts, such as autocast, that are open before `cut`."""
    entries = {node: index for index, node in enumerate(nodes[:cut]) if opens_region(node)}
    exits = [(node, index) for index, node in enumerate(nodes) if index >= cut and closes_region(node)]
    return [
        at for node, index in exits for used in node.all_input_nodes if used in entries for at in (entries[used], index)
    ]


def switches_of_gradients(nodes: Sequence[Node], cut: int) -> list[int]:
    """Their indices, if `cut` lies under one: a program that turns gradients back on returns views without them."""
    switches = [index for index, node in enumerate(nodes) if node.target is torch._C._set_grad_enabled]
    before = [nodes[index].args[0] for index in switches if index < cut]
    return switches if before and before[-1] != torch.is_grad_enabled() else []


def opens_region(node: Node) -> bool:
    return node.target is torch.amp._enter_autocast or node.target is torch.autograd.grad_mode._enter_inference_mode


def closes_region(node: Node) -> bool:
    return node.target is torch.amp._exit_autocast or node.target is torch.autograd.grad_mode._exit_inference_mode
