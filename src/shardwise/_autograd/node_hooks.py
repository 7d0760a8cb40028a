"""Hooks on `x.grad_fn`. The node works on shards, and its hooks see global gradients, or raise where they read one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd.gradients import local_gradient, wrap_gradient
from shardwise._tensor import convert
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.spec import Spec
from shardwise._utils import callsite

Specs = Sequence[Spec | None]  # None for a plain tensor
_OUTPUTS, _INPUTS = "shardwise_outputs", "shardwise_inputs"


def grad_fn_of(tensor: DistTensor) -> Any:
    # The spec is noted on the node, for the hooks that it may be about to get.
    history = tensor._history
    node: Any = history.grad_fn
    if node is not None and len(tensor._spec.layout.grid.ranks) > 1 and _INPUTS not in node.metadata:
        outputs = node.metadata.setdefault(_OUTPUTS, {})
        if history is tensor._local and (tensor._link is None or tensor._link.planner is None):
            outputs[history.output_nr] = tensor._spec
    return node


def describe(node: Any, inputs: Specs, outputs: Specs) -> None:
    """For a node all of whose specs are known."""
    node.metadata.update({_INPUTS: dict(enumerate(inputs)), _OUTPUTS: dict(enumerate(outputs))})


def global_gradients(shards: Sequence[Any], specs: Specs) -> tuple[Any, ...]:
    return tuple(b if b is None or spec is None else wrap_gradient(b, spec) for b, spec in zip(shards, specs))


def as_node_takes(gradient: Any, spec: Spec | None, shape: torch.Size | None = None) -> Any:
    if not isinstance(gradient, Tensor):
        return gradient
    if shape is not None and gradient.shape != shape:
        gradient = gradient.sum_to_size(shape)  # as the engine does for an input that was broadcast
    return convert.as_plain(gradient) if spec is None else local_gradient(gradient, spec)


def _refuse() -> NoReturn:
    raise RuntimeError(
        "a hook on the grad_fn of a DistTensor cannot use the gradients of the op's inputs or other outputs, of which "
        "this rank has only parts; use register_hook on those tensors, or Module.register_full_backward_hook"
    )


class _Unknown(Sequence[Tensor]):
    """Gradients whose layouts nothing records: some are shards, and some are terms of sums."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: object) -> NoReturn:
        _refuse()


def _run_hook(hook: Callable[..., Any], *groups: Sequence[Any]) -> Any:
    """A node's pre-hook gets the gradients of its outputs. Its hook gets those of its inputs first."""
    notes = getattr(_internals.current_node(), "metadata", {})  # compiled autograd runs hooks outside their node
    if _OUTPUTS not in notes:
        return hook(*groups)
    known = [notes.get(_INPUTS, {}), notes[_OUTPUTS]][-len(groups) :]
    shown = [
        global_gradients(shards, [specs.get(index) for index in range(len(shards))])
        if all(shard is None or index in specs for index, shard in enumerate(shards))
        else _Unknown(len(shards))
        for shards, specs in zip(groups, known, strict=True)
    ]
    changed = hook(*shown)
    if changed is None or changed is shown[0]:
        return None
    if isinstance(shown[0], _Unknown):
        _refuse()
    return tuple(as_node_takes(gradient, known[0].get(index)) for index, gradient in enumerate(changed))


def guard_registration(native: Any) -> Any:
    """Every node hands its new hooks to this one function of torch's, which is not told the node."""

    def register(hooks: Any, hook: Callable[..., Any]) -> Any:
        if sys._getframe(1).f_code.co_filename.startswith(callsite.PACKAGE):
            return native.__func__(hooks, hook)
        return native.__func__(hooks, lambda *groups: _run_hook(hook, *groups))

    return staticmethod(register)
