"""Torch's fused attention kernels, called so that they give and take the log-sum-exp of each query's scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from shardwise import _internals
from shardwise._comm import world
from shardwise._utils.trees import map_leaves

_HALVES = (torch.float16, torch.bfloat16)


class Tile(NamedTuple):
    """Attention of some queries to some keys."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool


class CpuKernel:
    """`forward` gives the output, the log-sum-exp, and what `backward` needs to repeat its dropout.

    `backward` takes the output and log-sum-exp over all keys, and gives the tile's terms of the three gradients.
    """

    def __init__(self, dropout_p: float, scale: float | None) -> None:
        self.dropout_p, self.scale = dropout_p, scale
        self.stands_in_for_formula = False  # one device would not run a fused kernel on the whole call

    def forward(self, tile: Tile) -> tuple[Tensor, Tensor, Any]:
        out, lse = _internals.fused_attention(*tile[:3], 0.0, tile.is_causal, attn_mask=tile.bias, scale=self.scale)
        return out, lse, None

    def backward(self, tile: Tile, gradient: Tensor, out: Tensor, lse: Tensor, state: Any) -> Any:
        return _internals.fused_attention_backward(
            gradient, *tile[:3], out, lse, 0.0, tile.is_causal, attn_mask=tile.bias, scale=self.scale
        )


class FlashKernel(CpuKernel):
    """CUDA's, for half precision with no mask."""

    def forward(self, tile: Tile) -> tuple[Tensor, Tensor, Any]:
        out, lse, *state, _ = _internals.flash_attention(*tile[:3], self.dropout_p, tile.is_causal, scale=self.scale)
        return out, lse, state

    def backward(self, tile: Tile, gradient: Tensor, out: Tensor, lse: Tensor, state: Any) -> Any:
        *sizes, seed, offset = state
        given = (gradient, *tile[:3], out, lse.contiguous(), *sizes, self.dropout_p, tile.is_causal, seed, offset)
        return _internals.flash_attention_backward(*given, scale=self.scale)


class EfficientKernel(CpuKernel):
    """CUDA's memory-efficient one. It knows no grouped queries, and pads the rows of its bias and log-sum-exp."""

    def _operands(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        query, key, value, bias, _ = tile
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        if bias is not None:
            keys = key.shape[2]
            bias = F.pad(bias, (0, -keys % 16)).contiguous()[..., :keys].expand(*query.shape[:3], keys)
        return query, key, value, bias

    def forward(self, tile: Tile) -> tuple[Tensor, Tensor, Any]:
        given = (*self._operands(tile), True, self.dropout_p, tile.is_causal)
        out, lse, *seeds = _internals.efficient_attention(*given, scale=self.scale)
        return out, lse[..., : out.shape[2]], (lse.shape[2], seeds)

    def backward(self, tile: Tile, gradient: Tensor, out: Tensor, lse: Tensor, state: Any) -> Any:
        length, seeds = state
        lse = F.pad(lse, (0, length - lse.shape[2]), value=math.inf).contiguous()
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # it assumes the order in which it writes
        given = (gradient, *self._operands(tile), out, lse, *seeds, self.dropout_p, [True, True, True, False])
        for_query, *others, _ = _internals.efficient_attention_backward(*given, tile.is_causal, scale=self.scale)
        return for_query, *(other.unflatten(1, (tile.key.shape[1], -1)).sum(2) for other in others)


def is_fused_on_cuda(args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether `scaled_dot_product_attention` would give these arguments to a fused kernel. It reads no values."""

    def stand_in(x: Tensor) -> Tensor:
        is_cast = torch.is_autocast_enabled("cuda") and x.dtype == torch.float32
        dtype = torch.get_autocast_dtype("cuda") if is_cast else x.dtype
        return torch.empty(x.shape[-1:], dtype=dtype, device=x.device).expand(x.shape).requires_grad_(x.requires_grad)

    return bool(_internals.choose_attention(*map_leaves(Tensor, stand_in, args), **options) != SDPBackend.MATH.value)


def fused_kernel(tile: Tile, dropout_p: float, scale: float | None) -> CpuKernel | None:
    """The kernel for such tiles, if there is one. It does not depend on their lengths, which differ between ranks."""
    query, bias = tile.query, tile.bias
    flags, width = torch.backends.cuda, query.shape[-1]
    alike = all(x.ndim == 4 and (len(x), x.shape[3], x.dtype) == (len(query), width, query.dtype) for x in tile[:3])
    if not alike or not len(query) or not query.shape[1] or not query.is_floating_point():
        return None
    if bias is not None and (bias.requires_grad or bias.dtype not in (torch.bool, query.dtype)):
        return None
    if not query.is_cuda:
        # A dry run for GPUs counts their fused dropout, which the CPU lacks.
        drops = dropout_p and not (query.is_meta and world.device().type == "cuda")
        return CpuKernel(dropout_p, scale) if flags.flash_sdp_enabled() and not drops else None
    if width % 8 or query.dtype == torch.float64 or not 0 <= dropout_p < 1:
        return None
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    if flags.flash_sdp_enabled() and is_recent and query.dtype in _HALVES and bias is None and width <= 192:
        return FlashKernel(dropout_p, scale)
    is_usable = flags.mem_efficient_sdp_enabled() and (is_recent or query.dtype != torch.bfloat16)
    return EfficientKernel(dropout_p, scale) if is_usable else None
