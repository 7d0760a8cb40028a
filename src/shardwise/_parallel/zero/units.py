"""Groups of sharded parameters that are gathered together."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import unsharded
from shardwise._comm import lineage, world
from shardwise._layout.strides import dense_strides
from shardwise._parallel.zero import layouts
from shardwise._parallel.zero.gathered import Origin
from shardwise._reshard.batched import Share, start_gathers
from shardwise._reshard.division import Division, division
from shardwise._reshard.transfer import absent_shard
from shardwise._tensor import offload
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.links import ensure_reduced, stamp_of
from shardwise._tensor.spec import Spec
from shardwise._utils import scopes


@dataclasses.dataclass(eq=False)
class Slot:
    """A place in a module, and not the parameter in it, which loading, tying or `functional_call` may replace."""

    unit: Unit
    parameters: dict[str, Any]
    name: str
    dtype: torch.dtype | None
    dims: layouts.Dims


class Form(NamedTuple):
    """How modules see a parameter."""

    spec: Spec
    division: Division
    strides: tuple[int, ...]  # of the gathered shard


@functools.lru_cache(maxsize=4096)
def _form(sharded: Spec, dims: layouts.Dims, dtype: torch.dtype | None, _rank: int) -> Form:
    layout = layouts.undivided(sharded.layout, dims)
    dtype = dtype if dtype is not None and sharded.dtype.is_floating_point else sharded.dtype
    divided = division(layout, sharded.layout)
    return Form(Spec.dense(layout, dtype, sharded.order), divided, dense_strides(divided.shape, sharded.order))


class Group(tuple[object, ...]):
    """What a unit's slots held at one time. Backward gathers that again, whatever they hold by then.

    Its items serve only to compare it.
    """

    name: str
    tied: set[int]  # the members that are in several slots
    members: dict[int, tuple[DistTensor, Form, torch.device]]


class Unit:
    def __init__(self, name: str, offloads: bool) -> None:
        # Its gathers carry this, or ranks that run different layers of one shape would mix their shards.
        self.name, self.offloads = name, offloads
        self.slots: list[Slot] = []

    def group(self) -> Group:
        members, tied, rank = {}, set(), world.rank()
        for slot in self.slots:
            parameter = slot.parameters.get(slot.name)
            if type(parameter) is not DistTensor:
                continue
            if id(parameter) in members:
                tied.add(id(parameter))
            sharded = unsharded.sharded_form(parameter) if id(parameter) in unsharded.ids else parameter
            if sharded._link is not None:
                ensure_reduced(sharded)
            if self.offloads and sharded is parameter:
                layouts.offload_parameter(parameter)  # it may have been loaded, or moved with its model
            spec, shard = sharded._spec, sharded._local
            form, is_offloaded = _form(spec, slot.dims, slot.dtype, rank), self.offloads and offload.is_on_host(shard)
            if is_offloaded or form.spec.layout is not spec.layout or form.spec.dtype is not spec.dtype:
                members[id(parameter)] = (
                    parameter,
                    form,
                    world.device() if is_offloaded and shard.is_cpu else shard.device,
                )
        group = Group([(key, form.spec, device) for key, (_, form, device) in members.items()])
        group.name, group.members, group.tied = self.name, members, tied
        return group


def _states(shards: Iterable[DistTensor]) -> list[tuple[Spec, int, tuple[int, int]]]:
    return [(each._spec, id(each._local.untyped_storage()), stamp_of(each._local)) for each in shards]


class Gather:
    """A group's values, on their way or arrived. Making one starts its collectives: one for each dtype and mesh."""

    def __init__(self, group: Group) -> None:
        self.group = group
        shards = [unsharded.sharded_form(m[0]) if key in unsharded.ids else m[0] for key, m in group.members.items()]
        self._shards = {key: sharded._local for key, sharded in zip(group.members, shards)}
        self._states = dict(zip(group.members, _states(shards)))
        self._values: dict[int, Tensor] = {}
        batches: dict[tuple[Any, ...], list[tuple[DistTensor, Form, Share]]] = {}
        for sharded, (parameter, form, device) in zip(shards, group.members.values()):
            if sharded._spec.layout is not form.division.fine:
                raise RuntimeError("a fully sharded parameter changed its shape or layout between forward and backward")
            share = Share(form.division, sharded._local.detach(), form.spec.order)
            batch = form.spec.dtype, device, form.division.group, sharded.device
            batches.setdefault(batch, []).append((parameter, form, share))
        # The values may outlive a region of inference mode.
        with torch.inference_mode(False), lineage.labelled(group.name):
            self._arrivals = [self._start(batch, *key[:2]) for key, batch in batches.items()]

    def _start(
        self, batch: list[tuple[DistTensor, Form, Share]], dtype: torch.dtype, device: torch.device
    ) -> Callable[[], None]:
        is_member = batch[0][1].spec.layout.grid.coordinate(world.rank()) is not None
        write = start_gathers([share for _, _, share in batch], dtype, device) if is_member else None

        @scopes.inside("packing")
        def arrive() -> None:
            if write is None:
                like = torch.empty(0, dtype=dtype, device=device)
                shards = [absent_shard(form.spec.layout, like, form.spec.order) for _, form, _ in batch]
            else:
                shards = [
                    torch.empty_strided(form.division.shape, form.strides, dtype=dtype, device=device)
                    for _, form, _ in batch
                ]
                write(shards)
            for (parameter, _, share), values in zip(batch, shards, strict=True):
                if not share.values.is_inference():
                    # With the shard's version counter, so that torch's own check fires if the shard changes.
                    gathered, values = values, share.values
                    _internals.set_data(values, gathered)
                self._values[key := id(parameter)] = values
                storage: Any = values.untyped_storage()
                storage.shardwise_origin = Origin(
                    self.group, parameter, self._shards[key], dtype, values.device, values.stride()
                )

        return arrive

    def wait(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        with torch.inference_mode(False):
            for arrive in arrivals:
                arrive()

    def current(self, keys: Sequence[int], shards: Sequence[DistTensor]) -> list[tuple[Tensor, tuple[int, int]]] | None:
        """The values and stamps of these members, or None if one of their shards has changed since it was sent."""
        if self._arrivals:
            self.wait()
        if list(map(self._states.__getitem__, keys)) != _states(shards):
            return None
        return [(self._values[key], self._states[key][2]) for key in keys]
