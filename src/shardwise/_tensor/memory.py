"""Which memory a DistTensor uses: `.data = ...`, shared buffers, copies and host memory mapped to a GPU."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._tensor import assigned, convert, host_memory, provenance, values
from shardwise._tensor.dist_tensor import DistTensor, Link, local_of, wrap
from shardwise._tensor.links import Mirror, ensure_reduced

_OWN_ATTRIBUTES = {"_local", "_spec", "_link", "_lineage", "_resharded", "_wrapped_grad"}


def set_data(tensor: DistTensor, value: Tensor) -> None:
    """The tensor keeps its layout if the shape stays. It shares the memory of a value that lies so already."""
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    layout = tensor._spec.layout.reduced()
    source = ensure_reduced(convert.as_distributed(value.detach(), layout))
    have = source._spec.layout
    target = layout if have.shape == layout.shape else have
    if have.grid is not target.grid or have.shardings != target.shardings or assigned.is_wider(value, target):
        source = convert.resharded(source, target)
        assigned.tie(source, value, "x.data = value")
    elif have is not target:
        source = wrap(source._local, source._spec.with_layout(target), source._link)
    use_memory_of(tensor, source)
    provenance.assign(tensor, value)


def use_memory_of(tensor: DistTensor, source: DistTensor) -> None:
    """Take the shard and the layout of `source`, and keep the tensor's identity, history and gradient."""
    shard, before = tensor._local, tensor._spec.layout
    after = source._spec.layout
    reshards_gradient = shard.is_leaf and before.shape == after.shape and before.reduced() is not after.reduced()
    gradient = tensor.grad if reshards_gradient else None
    if type(shard) is type(source._local) and shard.is_meta == source._local.is_meta:
        _internals.set_data(shard, source._local)
    else:
        shard = source._local.detach().requires_grad_(shard.requires_grad)
    tensor._become(wrap(shard, source._spec, source._link))
    if gradient is not None:
        tensor.grad = gradient


def share_buffer(tensor: DistTensor, other: Tensor) -> None:
    if not isinstance(other, Tensor) or (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
        found = f"{list(other.shape)} {other.dtype}" if isinstance(other, Tensor) else repr(other)
        raise ValueError(f"share_buffer_to needs a tensor of {list(tensor.shape)} {tensor.dtype}, not {found}")
    if isinstance(other, DistTensor):
        use_memory_of(other, ensure_reduced(tensor).detach())
    elif tensor._spec.layout.sharded_axes or isinstance(tensor._link, Mirror) or not values.has_values(tensor):
        raise ValueError(
            f"a plain tensor holds all values, so it cannot share the buffer of {tensor._spec.layout}; "
            "pass a DistTensor, or reshard to a replicated layout first"
        )
    else:
        other.data = ensure_reduced(tensor)._local


def is_shared(tensor: DistTensor, other: Tensor) -> bool:
    return _internals.same_storage(home_of(tensor), home_of(other))


def home_of(tensor: Tensor) -> Tensor:
    """The shard whose memory a tensor stands for."""
    shard, link = local_of(tensor), getattr(tensor, "_link", None)
    while isinstance(link, Mirror):
        shard, link = link.base, link.base_link
    return shard


def map_to_gpu(tensor: DistTensor, device_id: int) -> None:
    if tensor.device.type != "cpu":
        raise RuntimeError(f"uva() maps CPU memory, but this tensor is on {tensor.device}; call .cpu() first")
    if not torch.cuda.is_available():
        raise RuntimeError("uva() needs CUDA, which is not available here; keep using the tensor on the CPU")
    if not 0 <= device_id < torch.cuda.device_count():
        raise RuntimeError(f"there is no CUDA device {device_id}; use one from 0 to {torch.cuda.device_count() - 1}")
    if isinstance(ensure_reduced(tensor)._link, Mirror):
        raise RuntimeError("uva() cannot map a view that had to be resharded; clone() it first")
    shard, device = tensor._local.detach(), torch.device("cuda", device_id)
    mapped = host_memory.mapped(shard, device) if values.has_values(tensor) and shard.numel() else shard.to(device)
    gradient = tensor.grad if tensor.is_leaf else None
    use_memory_of(tensor, wrap(mapped, tensor._spec))
    if gradient is not None:
        tensor.grad = gradient.to(device)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def twin(tensor: DistTensor, shard: Tensor, link: Link | None = None) -> DistTensor:
    result = wrap(shard, tensor._spec, link)
    vars(result).update(user_attributes(tensor))
    return result


def deep_copy(tensor: DistTensor, memo: dict[int, Any]) -> DistTensor:
    shard = tensor._local
    if isinstance(tensor, torch.nn.Parameter):  # which, on one device, leaves its gradient and its aliases behind
        shard = shard.detach().clone(memory_format=torch.preserve_format).requires_grad_(shard.requires_grad)
    else:
        shard = copy.deepcopy(shard, memo)
    result = memo[id(tensor)] = wrap(shard, tensor._spec)
    vars(result).update(copy.deepcopy(user_attributes(tensor), memo))
    return result
