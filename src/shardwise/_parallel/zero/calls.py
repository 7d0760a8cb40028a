"""The hooks by which a module's call gathers parameters, in place, and shards them again.

A layer's call gathers its own. Reading any other as an attribute gathers that one's unit for the innermost call.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _internals
from shardwise._autograd import unsharded
from shardwise._parallel.derived import parametrizations_of
from shardwise._parallel.zero import layouts
from shardwise._parallel.zero.pool import Call, end_backward, in_backward, pool, reach, regather
from shardwise._parallel.zero.saved import forgetting_weights
from shardwise._parallel.zero.units import Slot, Unit
from shardwise._tensor.dist_tensor import DistTensor, local_of
from shardwise._utils.trees import map_leaves

_now = functools.partial(getattr, pool, "time")


class _Forward:
    """The outermost call, outside backward."""

    thread = 0  # that ran the last one
    is_in_a_call = False  # in a form that Dynamo can guard on

    def __init__(self, hooks: Hooks) -> None:
        _Forward.thread = threading.get_ident()
        self.expected = hooks.last_order
        self.order: list[Unit] = []
        self.latest: Call | None = None
        # Other hooks, those of checkpointing above all, count on seeing every tensor.
        has_room = torch.is_grad_enabled() and not _internals.saved_tensor_hooks_are_active()
        self.saving = forgetting_weights(_now, regather) if has_room else None

    def next_after(self, unit: Unit) -> list[Unit]:
        """What followed last time."""
        position = len(self.order)
        self.order.append(unit)
        return self.expected[position + 1 : position + 2] if self.expected[position : position + 1] == [unit] else []


class _Open(NamedTuple):
    call: Call
    hooks: Hooks
    frame: FrameType | None


class _Running(threading.local):
    forward: _Forward | None = None

    def __init__(self) -> None:
        self.calls: list[_Open] = []


_running = _Running()


def _module_call(wanted: FrameType | None = None) -> FrameType | None:
    """The frame of the innermost module's call, or `wanted` if that is still running."""
    frame = inspect.currentframe()
    while frame is not None and not (frame is wanted if wanted else frame.f_code is _internals.MODULE_CALL):
        frame = frame.f_back
    return frame


def recover() -> None:
    """Shard what a failed backward left gathered, or a `KeyboardInterrupt`, after which torch runs no hook."""
    calls = _running.calls
    while calls and calls[-1].frame is not None and _module_call(calls[-1].frame) is None:
        _close()
    if pool.holders and not calls and not in_backward() and _Forward.thread == threading.get_ident():
        end_backward()


class Parameters(dict[str, Any]):
    """Takes the place of a module's dict of parameters."""

    slots: dict[str, Slot]
    template: Slot  # for the parameters that the module gets later
    lists: list[Parameters]  # of its parametrizations
    has_changed = False
    compiles_as_a_dict = True

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if (pool.holders or _running.calls) and id(parameter) not in unsharded.ids and name in self.slots:
            _gather_on_demand(self.slots[name].unit, parameter)
        return parameter

    def __setitem__(self, name: str, value: Any) -> None:
        self.has_changed |= name not in self
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.has_changed = True
        super().__delitem__(name)

    def items(self) -> Any:
        if pool.holders:
            recover()
        return super().items()

    def add_slot(self, slot: Slot) -> None:
        if (old := self.slots.get(slot.name)) is not None:
            old.unit.slots.remove(old)
        self.slots[slot.name] = slot
        slot.unit.slots.append(slot)

    def follow(self, module: nn.Module) -> None:
        """Weight norm, pruning and parametrizations move a weight to other names, or make new ones from it."""
        lists = [parameters_of(each, self.template) for each in parametrizations_of(module)]
        for gone in self.lists:
            while gone.slots and not any(gone is each for each in lists):
                _, slot = gone.slots.popitem()
                slot.unit.slots.remove(slot)
        for parameters in (self, *lists):
            for name, parameter in dict.items(parameters):
                if type(parameter) is DistTensor and name not in parameters.slots:
                    dims = vars(parameter).get(layouts.GATHERED_ALONG, self.template.dims)
                    if layouts.free_dims(unsharded.sharded_form(parameter)._spec.layout, dims) != dims:
                        vars(parameter)[layouts.GATHERED_ALONG] = dims
                    parameters.add_slot(dataclasses.replace(self.template, parameters=parameters, name=name, dims=dims))
        self.lists, self.has_changed = lists, False


def parameters_of(module: nn.Module, template: Slot) -> Parameters:
    parameters = _internals.parameters_of(module)
    if not isinstance(parameters, Parameters):
        parameters = Parameters(parameters)
        parameters.slots, parameters.template, parameters.lists = {}, template, []
        _internals.set_parameters(module, parameters)
    return parameters


def _gather_on_demand(unit: Unit, parameter: object) -> None:
    if torch.compiler.is_compiling():  # which ranks do at different times
        return
    recover()
    # With no call, a checkpointed function that is no module may be being recomputed.
    if not (_running.calls or (in_backward() and torch.is_grad_enabled())):
        return
    group = unit.group()
    holder = next((call for call in reversed(pool.holders) if group in call.groups), None)
    if id(parameter) not in group.members:
        return
    if _running.calls and not any(each.call is holder for each in _running.calls):
        _acquire(_running.calls[-1].call, unit)
    elif holder is not None:
        pool.unshard(holder, group)


def _acquire(call: Call, unit: Unit) -> None:
    group = unit.group()
    call.groups[group] = None
    pool.hold(call)
    if _running.forward is not None and not in_backward():
        pool.prefetch([following.group() for following in _running.forward.next_after(unit)])
    pool.unshard(call, group)


def _close() -> Call:
    (call, hooks, _), forward = _running.calls.pop(), _running.forward
    call.end, _Forward.is_in_a_call = pool.time, bool(_running.calls)
    if not _running.calls and forward is not None:
        _running.forward, pool.ahead, hooks.last_order = None, [], forward.order
        if forward.saving is not None:
            forward.saving.__exit__()
    pool.release([call])
    return call


@dataclasses.dataclass(eq=False)
class Hooks:
    """On every module, as any may be called on its own. Only those of layers act inside another call."""

    only_reshards: ClassVar[bool] = True  # so that a pipeline may skip a module that has this hook
    dtype: torch.dtype | None
    is_layer: bool
    units: list[Unit] = dataclasses.field(default_factory=list)
    last_order: list[Unit] = dataclasses.field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "last_order": []}  # or a copy of one module would copy all that it ever called

    def _is_idle(self) -> bool:
        """So that a layer compiles into one graph, with the modules inside it."""
        return torch.compiler.is_dynamo_compiling() and not self.is_layer and _Forward.is_in_a_call

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._is_idle():
            return None
        return self._enter(module, args, kwargs, torch.compiler.is_dynamo_compiling() or _internals.compiles_calls())

    def leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """It also runs if the call has failed."""
        if not self._is_idle():
            self._leave(args, *rest)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        parameters, calls = _internals.parameters_of(module), _running.calls
        if isinstance(parameters, Parameters) and parameters.has_changed:
            parameters.follow(module)
        recover()
        if calls and not self.is_layer:
            return None
        is_recomputed = in_backward()
        if not calls and not is_recomputed:
            forward = _running.forward = _Forward(self)
            if forward.saving is not None:
                forward.saving.__enter__()
        pool.time += 1
        calls.append(_Open(Call(pool.time, is_compiled), self, _module_call()))
        _Forward.is_in_a_call = True
        for unit in self.units:
            _acquire(calls[-1].call, unit)
        if self.dtype is None or (is_recomputed and not self.is_layer):
            return None
        return map_leaves(Tensor, self._cast, (args, kwargs))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() and tensor.dtype != self.dtype else tensor

    def _leave(self, args: Any, *rest: Any) -> None:
        recover()
        forward = _running.forward
        if _running.calls and _running.calls[-1].hooks is self:
            call = _close()
            if forward is not None and call.groups and torch.is_grad_enabled() and not in_backward():
                _prepare_backward(call, forward, (args, rest[:-1]), rest[-1])


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield local_of(value)
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def _prepare_backward(call: Call, forward: _Forward, inputs: Any, outputs: Any) -> None:
    # The gradient of a lone weight, such as an embedding's, hardly ever needs its values.
    is_lone = sum(len(group.members) for group in call.groups) == 1 and not call.may_be_recomputed
    if is_lone and not any(tensor.requires_grad for tensor in _tensors_in(inputs)):
        return
    # An in-place op on a view drops the view's node from the graph, but not its base's.
    nodes = [each.grad_fn for tensor in _tensors_in(outputs) for each in (tensor, _internals.root_of(tensor))]
    hooked = [node for node in dict.fromkeys(nodes) if node is not None]
    for node in hooked:
        node.register_prehook(functools.partial(reach, call))
    if hooked:
        call.previous, forward.latest = forward.latest, call


_internals.run_eagerly(Hooks._enter, Hooks._leave, _gather_on_demand, recover, reach)
