"""Parameters that ZeRO 3 has gathered in place. Their gradients and hooks stay with their sharded form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise._comm.lineage import Lineage
from shardwise._tensor import memory
from shardwise._tensor.dist_tensor import DistTensor, Link, wrap
from shardwise._tensor.spec import Spec

_T = TypeVar("_T")


class _Entry(NamedTuple):
    parameter: DistTensor  # held, so that its id stays its own
    link: Link
    before: tuple[Tensor, Spec, Link | None]
    lineage: Lineage | None
    gradient: DistTensor | None


_entries: dict[int, _Entry] = {}
_forms: dict[int, DistTensor] = {}  # few are ever asked for
ids = _entries.keys()  # of the parameters that are gathered just now


def sharded_form(tensor: _T) -> _T | DistTensor:
    """The tensor itself, unless it is gathered just now."""
    entry = _entries.get(id(tensor))
    if entry is None:
        return tensor
    if id(tensor) not in _forms:
        with torch.inference_mode(False):
            sharded = _forms[id(tensor)] = wrap(*entry.before)
        sharded._lineage, sharded._wrapped_grad = entry.lineage, entry.gradient
    return _forms[id(tensor)]


def unshard(changes: Iterable[tuple[DistTensor, Tensor, Spec, Link]]) -> None:
    """Give each parameter a gathered copy, with its spec and its link."""
    for parameter, copy, spec, link in changes:
        before = parameter._local, parameter._spec, parameter._link
        _entries[id(parameter)] = _Entry(parameter, link, before, parameter._lineage, parameter._wrapped_grad)
        parameter._wrapped_grad = None
        _assign(parameter, copy, spec, link)


def restore(*parameters: DistTensor) -> None:
    """Give those that are gathered their shards back. It does not communicate."""
    for parameter in parameters:
        if (entry := _entries.pop(id(parameter), None)) is None:
            continue
        assigned = None if parameter._link is entry.link else parameter.detach()  # by `.data = ...`
        if (form := _forms.pop(id(parameter), None)) is not None:
            entry = entry._replace(before=(form._local, form._spec, form._link), gradient=form._wrapped_grad)
        _assign(parameter, *entry.before)
        parameter._wrapped_grad = entry.gradient
        if assigned is not None:
            before = parameter._local.data
            memory.set_data(parameter, assigned.to(parameter.device, parameter.dtype))
            keep_precision(parameter._local, before, assigned.dtype)


def keep_precision(shard: Tensor, before: Tensor, dtype: torch.dtype) -> None:
    """After a write by way of `dtype`: the elements that it left alone must not be rounded to it."""
    if dtype is not shard.dtype and shard.shape == before.shape:
        shard.data.copy_(torch.where(before.to(dtype) == shard.data, before, shard.data))


def _assign(parameter: DistTensor, shard: Tensor, spec: Spec, link: Link | None) -> None:
    now = parameter._spec
    if now.dtype is spec.dtype and now.strides == spec.strides and shard.device == parameter.device:
        parameter._local, parameter._spec, parameter._link, parameter._resharded = shard, spec, link, None
    else:
        with torch.inference_mode(False):
            parameter._become(wrap(shard, spec, link))
