"""`backward` and `grad` with any mix of plain and distributed roots, seeds and inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import buckets, no_sync, second_graph, transforms
from shardwise._autograd.gradients import local_gradient, wrap_gradient
from shardwise._autograd.unsharded import sharded_form
from shardwise._comm import lineage, world
from shardwise._rules.table import query
from shardwise._tensor import convert, non_member, pipeline_hooks, provenance, tracing
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils.trees import leaves, map_leaves

Tensors = Tensor | Sequence[Tensor]


def _current_shard(tensor: Any) -> Any:
    if not isinstance(tensor, DistTensor):
        return tensor
    return convert.as_distributed(tensor, tensor._spec.layout)._local


def _seed_for(root: Any, seed: Any) -> Any:
    if not isinstance(seed, Tensor):
        return seed
    return local_gradient(seed, root._spec) if isinstance(root, DistTensor) else convert.as_plain(seed)


def _local_seeds(roots: Sequence[Any], seeds: Sequence[Any], create_graph: bool) -> tuple[Any, ...]:
    with torch.set_grad_enabled(create_graph):
        return tuple(_seed_for(root, seed) for root, seed in zip(roots, seeds, strict=True))


def run_engine(engine: Callable[..., Any], roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the one call through which `backward` and `grad` enter autograd: `plain.backward(seed)` asks no seed."""
    if tracing.current is not None:  # the compiler differentiates a graph of shards, and nothing runs yet
        return engine(roots, seeds, *args, **kwargs)
    if not world.current.keeps_lineages:
        return _run_on_shards(engine, roots, seeds, *args, **kwargs)
    # With a thread for each device, which of two collectives comes first would be a race.
    with (
        _announced(roots, seeds, bool(kwargs.get("accumulate_grad"))),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return _run_on_shards(engine, roots, seeds, *args, **kwargs)


def _announced(roots: Sequence[Any], seeds: Sequence[Any], accumulates: bool) -> Any:
    """The context in which the pass's collectives carry the lineage of its roots."""
    if not world.current.keeps_lineages or lineage.running.lineage is not None:
        return contextlib.nullcontext()
    backward = lineage.Open()
    # The stages of a pipeline each run passes of their own.
    backward.accumulates = accumulates and pipeline_hooks.current is None
    with lineage.carrying(backward):
        for root, seed in zip(roots, seeds):
            if type(root) is not DistTensor:
                continue
            own, grid = provenance.current_of(root), root._spec.layout.grid
            if backward.grid in (None, grid):
                backward.digest, backward.grid = hash((backward.digest, own.digest)), grid
                backward.trail = lineage.joined(backward.trail, own.trail)
            provenance.note_gradient(root, grid, "backward")
            if isinstance(seed, Tensor) and root.ndim:
                provenance.note_gradient(seed, grid, "backward")
    return lineage.carrying(backward)


def _run_on_shards(
    engine: Callable[..., Any],
    roots: Any,
    seeds: Any,
    retain: Any,
    create_graph: Any,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if any(type(tensor) is DistTensor for group in (roots, seeds, inputs) for tensor in group):
        seeds = _local_seeds(roots, seeds, bool(create_graph))
        roots, inputs = tuple(map(_current_shard, roots)), tuple(map(_current_shard, map(sharded_form, inputs)))
    for tensor in inputs:
        if refusal := getattr(getattr(tensor, "grad_fn", None), "refusal_as_input", None):
            raise RuntimeError(refusal)
    if pipeline_hooks.current is not None:
        pipeline_hooks.current.allow_backward()
    non_member.update_versions()
    # The first backward outside `no_sync` also sends what is held for parameters that it does not reach.
    completes = no_sync.any_held() and kwargs.get("accumulate_grad") and _internals.current_graph_task() < 0
    if completes and create_graph:
        buckets.send_held_gradients()
    traffic = no_sync.traffic_count()
    hooks = second_graph.add_hooks(roots) if create_graph else ()
    try:
        result = engine(roots, seeds, retain, create_graph, inputs, *args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    # A backward that met no parameter of ours may have run on this rank alone.
    if completes and not no_sync.is_quiet() and no_sync.traffic_count() != traffic:
        buckets.send_held_gradients()
    return result


def backward_from_scalar(root: DistTensor, retain_graph: Any, create_graph: bool) -> None:
    """The usual call, for which every rank has the root and no seed has to be laid out."""
    with _announced((root,), (None,), True):
        torch.autograd.backward(root._local, None, retain_graph, create_graph)


@query([torch.autograd.backward])
def _on_to_the_engine(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It is no op: its roots may lie on different meshes."""
    return _internals.run_body(func, DistTensor, args, kwargs)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_single = isinstance(value, Tensor | torch.autograd.graph.GradientEdge)
    return (value,) if is_single else tuple(value)


@query([torch.autograd.grad])
def _grad_of_shards(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch hands every argument but the first two on by keyword."""
    if kwargs.get("is_grads_batched"):
        raise transforms.unsupported("is_grads_batched, which uses vmap,")
    roots, inputs = _as_tuple(args[0]), args[1]
    seeds = (None,) * len(roots) if kwargs.get("grad_outputs") is None else _as_tuple(kwargs["grad_outputs"])
    if len(seeds) != len(roots):
        raise RuntimeError(f"got {len(roots)} tensors and {len(seeds)} gradients")
    for root, seed in zip(roots, seeds, strict=True):
        if seed is None and isinstance(root, DistTensor) and root.requires_grad and root.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
    seeds = tuple(
        torch.ones_like(root) if seed is None and isinstance(root, DistTensor) else seed
        for root, seed in zip(roots, seeds, strict=True)
    )
    kwargs = {**kwargs, "grad_outputs": _local_seeds(roots, seeds, bool(kwargs.get("create_graph")))}
    wanted = map_leaves(DistTensor, sharded_form, dict(inputs) if isinstance(inputs, Mapping) else _as_tuple(inputs))
    with _announced(roots, seeds, False):
        found = func(tuple(map(_current_shard, roots)), map_leaves(DistTensor, _current_shard, wanted), **kwargs)

    def as_input(gradient: Tensor | None, source: Any) -> Tensor | None:
        return (
            wrap_gradient(gradient, source._spec) if gradient is not None and type(source) is DistTensor else gradient
        )

    if isinstance(wanted, dict):
        return type(found)((name, as_input(gradient, wanted[name])) for name, gradient in found.items())
    return tuple(map(as_input, found, wanted))


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    *,
    no_grad_vars: Tensors | None = None,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, with tensors through which no gradient flows.

    It communicates as backward does, so all ranks call it. Any tensor may be plain or distributed.

    Args:
        outputs: the tensors to differentiate.
        inputs: the tensors to differentiate by.
        grad_outputs: a seed for each output, in any layout; None for a scalar.
        retain_graph: whether the graph can be used again. The default is `create_graph`.
        create_graph: whether the gradients can be differentiated in turn.
        only_inputs: deprecated by torch, and ignored.
        allow_unused: whether an input that no output depends on gives None rather than an error.
        is_grads_batched: must be false with DistTensors.
        materialize_grads: whether an unused input gives zeros.
        no_grad_vars: tensors that count as constants. An input that is reached only through them is unused.

    Returns:
        A gradient for each input, in that input's layout.

    Raises:
        ValueError: if `no_grad_vars` holds anything but tensors.
        RuntimeError: where `torch.autograd.grad` does on one device.

    Examples:
        >>> x = sw.shard_tensor([1.0, 2.0, 3.0], sw.init_mesh(tp=2), ["tp"], requires_grad=True)
        >>> square = x * x
        >>> sw.grad((square + 5 * x).sum(), x, no_grad_vars=[square])[0].tolist()
        [5.0, 5.0, 5.0]
    """
    blocked = () if no_grad_vars is None else _as_tuple(no_grad_vars)
    if len(leaves(Tensor, blocked)) != len(blocked):
        raise ValueError(f"no_grad_vars takes a tensor or a list of tensors, not {no_grad_vars!r}")
    with contextlib.ExitStack() as hooks:
        for shard in map(_current_shard, blocked):
            if shard.grad_fn is not None:
                stop = functools.partial(_without, shard.output_nr)
                hooks.callback(shard.grad_fn.register_prehook(stop).remove)
        options = (retain_graph, create_graph, only_inputs, allow_unused, is_grads_batched, materialize_grads)
        return torch.autograd.grad(outputs, inputs, grad_outputs, *options)


def _without(position: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return (*gradients[:position], None, *gradients[position + 1 :])
