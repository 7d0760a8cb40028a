"""Embedding and cross entropy over a cut vocabulary or a cut batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._ops.blockwise import kernel, local_indices, require_in_range
from shardwise._rules.rule import Blocks, Dim, Dims, Operand, Rule, numbered
from shardwise._rules.table import lowering, rule

_NONE, _MEAN = 0, 1  # torch's codes for a loss's reduction; 2 is the sum


@rule("embedding")
def embedding(
    weight: Operand, indices: Operand, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Rule | None:
    """`v d, ... -> ... d`; summed v, each rank looking up the rows that it holds"""
    if weight.ndim != 2 or indices.dtype not in (torch.int32, torch.int64):
        return None

    def local(blocks: Blocks) -> Callable[..., Tensor]:
        if not blocks.is_cut("v"):
            return blocks.func
        runs = blocks.runs("v")
        position, holds_padding = local_indices(torch.tensor(padding_idx, device="cpu"), runs)
        padding = int(position) if holds_padding else -1

        def look_up(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
            require_in_range(indices, blocks.sizes["v"], "index out of range in self")
            positions, is_mine = local_indices(indices, runs)
            table = weight if runs else F.pad(weight, (0, 0, 0, 1))
            return torch.embedding(table, positions, padding).masked_fill(~is_mine.unsqueeze(-1), 0)

        return look_up

    batch = numbered(indices)
    # Frequencies are counted over all indices, and masked ones would count as the first row.
    whole = [*range(indices.ndim), "v"] if scale_grad_by_freq or sparse else []
    inputs: dict[Operand, Dims] = {weight: ["v", "d"], indices: batch}
    return Rule(inputs, [[*batch, "d"]], whole, "v", local=local, empty_ok=True, checked=[indices], orderly=True)


def _class_dims(logits: Operand) -> tuple[list[Dim], list[Dim]]:
    """The dims of the logits, whose classes are dim 1 unless there is no batch, and those of the targets."""
    dims = numbered(logits)
    at = min(1, logits.ndim - 1)
    return [*dims[:at], "c", *dims[at + 1 :]], [*dims[:at], *dims[at + 1 :]]


def _peak_rule(logits: Operand) -> Rule:
    dims, batch = _class_dims(logits)
    return Rule({logits: dims}, [batch], summed="c", reduction="max", empty_ok=True, orderly=True)


@kernel(_peak_rule)
def _peak(logits: Tensor) -> Tensor:
    at = min(1, logits.ndim - 1)
    return logits.amax(at) if logits.shape[at] else logits.sum(at) - torch.inf


def _terms_rule(
    logits: Operand, peak: Operand, target: Operand, weight: Operand | None, ignored: int, smooths: bool
) -> Rule:
    dims, batch = _class_dims(logits)
    inputs: dict[Operand, Dims] = {
        logits: dims,
        peak: batch,
        target: batch,
        **({} if weight is None else {weight: ["c"]}),
    }

    def local(blocks: Blocks) -> Callable[..., Tensor]:
        return lambda *args: blocks.func(*args, runs=blocks.runs("c"), classes=blocks.sizes["c"])

    return Rule(inputs, [[None, *batch]], summed="c", local=local, empty_ok=True, checked=[target], orderly=True)


@kernel(_terms_rule)
def _terms(
    logits: Tensor,
    peak: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignored: int,
    smooths: bool,
    runs: Any = None,
    classes: int | None = None,
) -> Tensor:
    """Per sample, stacked for one all-reduce: the sum of exponentials, the target's logit, and the sum of logits."""
    at = min(1, logits.ndim - 1)
    classes = logits.shape[at] if classes is None else classes
    require_in_range(target.masked_fill(target == ignored, 0), classes, "Target {index} is out of bounds.")
    positions, is_mine = local_indices(target, [(0, classes)] if runs is None else runs)
    shifted = logits.to(peak.dtype) - peak.unsqueeze(at)
    picked = shifted.gather(at, positions.unsqueeze(at)).squeeze(at) if shifted.shape[at] else shifted.sum(at)
    terms = [shifted.exp().sum(at), picked.masked_fill(~is_mine, 0)]
    if smooths:
        terms.append((shifted if weight is None else shifted * weight.view(-1, *[1] * (logits.ndim - at - 1))).sum(at))
    return torch.stack(terms)


def _has_class_targets(
    input: Operand, target: Operand, weight: Operand | None = None, *args: Any, **kwargs: Any
) -> bool:
    at = min(1, input.ndim - 1)
    fits = input.ndim > 0 and target.shape == (*input.shape[:at], *input.shape[at + 1 :]) and input.shape[at] > 0
    weighs = weight is None or (weight.shape, weight.dtype) == ((input.shape[at],), input.dtype)
    return fits and weighs and target.dtype == torch.int64 and input.dtype.is_floating_point


def _has_cut_classes(input: Operand, *args: Any, **kwargs: Any) -> bool:
    return _has_class_targets(input, *args, **kwargs) and input.is_cut(min(1, input.ndim - 1))


def _weights_of(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    counts = target != ignore_index
    if weight is None:
        return counts.to(dtype)
    return torch.embedding(weight.detach().unsqueeze(1), target * counts).squeeze(-1).to(dtype) * counts


def _reduced(losses: Tensor, weights: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    if reduction != _MEAN:
        return losses.sum()
    total, count = torch.stack([losses, weights]).flatten(1).sum(1) if losses.ndim else (losses, weights)
    return total / count


def _per_sample_rule(
    input: Operand, target: Operand, weight: Operand | None = None, reduction: int = _MEAN, *args: Any, **kwargs: Any
) -> Rule | None:
    if reduction != _NONE or not _has_class_targets(input, target, weight):
        return None
    dims, batch = _class_dims(input)
    return Rule({input: dims, target: batch}, [batch], empty_ok=input.ndim == 2, checked=[target], orderly=True)


rule("cross_entropy_loss nll_loss nll_loss_nd")(_per_sample_rule)


def _reduces_a_cut_batch(
    input: Operand, target: Operand, weight: Operand | None = None, reduction: int = _MEAN, *args: Any, **kwargs: Any
) -> bool:
    return reduction != _NONE and _has_class_targets(input, target, weight) and (input.is_cut() or target.is_cut())


def _over_a_cut_batch(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        reduction: int = _MEAN,
        ignore_index: int = -100,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """over a cut batch: the sum of the losses and that of their weights share one all-reduce"""
        losses = loss(input, target, weight, _NONE, ignore_index, *args, **kwargs)
        wide = torch.promote_types(losses.dtype, torch.float32)
        return _reduced(losses.to(wide), _weights_of(target, weight, ignore_index, wide), reduction).to(losses.dtype)

    return run


lowering("cross_entropy_loss", when=_reduces_a_cut_batch)(_over_a_cut_batch(torch.ops.aten.cross_entropy_loss))
lowering("nll_loss nll_loss_nd", when=_reduces_a_cut_batch)(_over_a_cut_batch(torch.ops.aten.nll_loss_nd))


@lowering("cross_entropy_loss", when=_has_cut_classes)
def cross_entropy_over_cut_classes(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """over cut classes: one all-reduce for the maxima, and one for the sums"""
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    wide, classes = torch.promote_types(input.dtype, torch.float32), input.shape[min(1, input.ndim - 1)]
    peak = _peak(input.detach()).to(wide)
    sum_of_exps, picked, *smoothed = _terms(input, peak, target, weight, ignore_index, label_smoothing > 0).unbind(0)
    normaliser, weights = sum_of_exps.log(), _weights_of(target, weight, ignore_index, wide)
    losses = (normaliser - picked) * weights
    if smoothed:
        spread = normaliser * (classes if weight is None else weight.sum()) - smoothed[0]
        losses = (1 - label_smoothing) * losses + label_smoothing / classes * spread
    result = _reduced(losses.masked_fill(target == ignore_index, 0), weights, reduction)
    return result if not input.is_meta and torch.is_autocast_enabled(input.device.type) else result.to(input.dtype)
