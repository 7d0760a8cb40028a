"""CUDA's fused attention kernels, by the formula. Only code that calls them by name gets them."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend


def _scores(query, key, bias, is_causal, scale):
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ key.mT * scale + (0 if bias is None else bias)
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if is_causal else scores


def _noise(like, p, seed, offset):
    generator = torch.Generator("cuda").manual_seed(int(seed))
    generator.set_offset(int(offset))
    return (torch.empty_like(like).uniform_(generator=generator) >= p) / (1 - p) if p else 1


def _forward(query, key, value, bias, p, is_causal, scale):
    """The result, the log-sum-exp of each row, and where the generator stood."""
    generator = torch.cuda.default_generators[0]
    state = [torch.tensor(n % 2**63, device="cpu") for n in (generator.initial_seed(), generator.get_offset())]
    generator.set_offset(generator.get_offset() + 4 * bool(p))
    scores = _scores(query, key, bias, is_causal, scale or query.shape[-1] ** -0.5)
    sums = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0)
    weights = scores.softmax(-1).nan_to_num(0) * _noise(scores, p, *state)
    result = weights @ value.float().repeat_interleave(query.shape[1] // value.shape[1], 1)
    return result.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2), sums, *state


def _backward(gradient, query, key, value, bias, result, sums, p, is_causal, state, scale):
    scale, groups, gradient = scale or query.shape[-1] ** -0.5, query.shape[1] // key.shape[1], gradient.float()
    weights = (_scores(query, key, bias, is_causal, scale) - sums[..., : query.shape[2], None]).exp()
    noise, (keys, values) = _noise(weights, p, *state), (x.float().repeat_interleave(groups, 1) for x in (key, value))
    for_scores = weights * (gradient @ values.mT * noise - (gradient * result).sum(-1, keepdim=True)) * scale
    by_head = for_scores.mT @ query.float(), (weights * noise).mT @ gradient
    return [x.to(query.dtype) for x in (for_scores @ keys, *(x.unflatten(1, (-1, groups)).sum(2) for x in by_head))]


def _flash(query, key, value, p=0.0, is_causal=False, wants_mask=False, *, scale=None):
    result, sums, *state = _forward(query, key, value, None, p, is_causal, scale)
    unused = query.new_empty(0)
    return result, sums, unused, unused, query.shape[2], key.shape[2], *state, unused


def _flash_backward(gradient, query, key, value, result, sums, *others, scale=None):
    p, is_causal, *state = others[4:]
    return tuple(_backward(gradient, query, key, value, None, result, sums, p, is_causal, state, scale))


def _efficient(query, key, value, bias, wants_sums, p=0.0, is_causal=False, *, scale=None):
    result, sums, *state = _forward(query, key, value, bias, p, is_causal, scale)
    return result, F.pad(sums, (0, -sums.shape[2] % 32), value=math.inf), *state


def _efficient_backward(gradient, query, key, value, bias, result, sums, *others, scale=None):
    seed, offset, p, _, *is_causal = others
    return *_backward(gradient, query, key, value, bias, result, sums, p, any(is_causal), (seed, offset), scale), None


KERNELS = {
    "_fused_sdp_choice": lambda *_, **__: SDPBackend.MATH.value,  # which is what this build runs for the device
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
