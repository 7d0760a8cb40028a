"""Ring attention: a rank keeps its queries, and gets each other rank's keys and values in turn, one step ahead."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm import background, collectives, world
from shardwise._layout.sharding import Run
from shardwise._ops.attention_tiles import CpuKernel, Tile
from shardwise._tensor import tracing

_MOST_SCORES = 2**24  # in a tile with a mask, which the kernels take as floats


class Ring:
    """`members` are positions in `ranks`, of which this rank is number `me`. Each holds `runs` of the sequence.

    All rings among `ranks` take their steps together, so that they need no groups of their own.
    """

    def __init__(self, ranks: collectives.Ranks, members: Sequence[int], me: int, runs: Sequence[list[Run]]) -> None:
        self.ranks, self.members, self.me, self.runs = ranks, members, me, runs
        self.lengths = [sum(stop - start for start, stop in each) for each in runs]

    def start_shift(self, pair: Tensor, distance: int, length: int) -> Callable[[], Tensor]:
        """Send keys and values `distance` members on, and get `length` of them from as far back."""
        shape, count = (*pair.shape[:3], length, pair.shape[4]), len(self.members)
        sent, received = [0] * len(self.ranks), [0] * len(self.ranks)
        sent[self.members[(self.me + distance) % count]] = pair.numel()
        received[self.members[(self.me - distance) % count]] = math.prod(shape)
        wait = background.start_all_to_all(pair.view(-1), sent, received, self.ranks)
        return lambda: wait().view(shape)

    def go_round(self, own: Tensor, visit: Callable[[int, Tensor], None]) -> None:
        """Visit each member with its keys and values, while the next one's arrive."""
        pair, count = own, len(self.members)
        for step in range(1, count):
            arriving = self.start_shift(own, step, self.lengths[self.me - step])
            visit((self.me - step + 1) % count, pair)
            pair = arriving()
        visit((self.me + 1) % count, pair)

    def tiles(
        self, member: int, query: Tensor, pair: Tensor, mask: Tensor | None, is_causal: bool
    ) -> Iterator[tuple[slice, slice, Tile]]:
        """The parts of this rank's queries and of the member's keys that meet, and their tile."""
        count = self.lengths[self.me]
        if not count or not self.lengths[member]:
            return
        if mask is None and not is_causal:
            yield slice(None), slice(None), Tile(query, pair[0], pair[1], None, False)
            return
        for keys, columns in _placed(self.runs[member]):
            key, value = pair[:, :, :, columns]
            if mask is None:
                # Runs are equal or apart, so the causal corner of a tile is the sequence's.
                for run, rows in _placed(self.runs[self.me]):
                    if run >= keys:
                        yield rows, columns, Tile(query[:, :, rows], key, value, None, run == keys)
                continue
            height = max(1, _MOST_SCORES // key.shape[2]) if mask.shape[2] > 1 else count
            for rows in (slice(start, start + height) for start in range(0, count, height)):
                part = mask[:, :, rows if mask.shape[2] > 1 else slice(None), slice(*keys)]
                if _hides_everything(part):
                    continue
                if part.dtype == torch.bool:
                    part = query.new_full(part.shape, -math.inf).masked_fill_(part, 0)
                yield rows, columns, Tile(query[:, :, rows], key, value, part, False)


def _hides_everything(mask: Tensor) -> bool:
    """Only where it costs nothing to look: a GPU would have to be waited for."""
    can_look = mask.is_cpu and collectives.has_values(mask) and not world.is_simulated() and tracing.current is None
    return can_look and mask.dtype == torch.bool and not mask.any()


def _placed(runs: Sequence[Run]) -> list[tuple[Run, slice]]:
    starts = itertools.accumulate((stop - start for start, stop in runs), initial=0)
    return [(run, slice(at, at + run[1] - run[0])) for run, at in zip(runs, starts)]


class _Softmax:
    """The output so far. Each query's sum of exponentials is `weight * exp(top)`."""

    def __init__(self, query: Tensor) -> None:
        wide = torch.promote_types(query.dtype, torch.float32)
        self.out = query.new_zeros(query.shape, dtype=wide)
        self.top = query.new_full(query.shape[:3], torch.finfo(wide).min, dtype=wide)
        self.weight = torch.zeros_like(self.top)

    def add(self, rows: slice, out: Tensor, lse: Tensor, bias: Tensor | None) -> None:
        weight: Any = 1
        if bias is not None:
            # Under a huge bias the kernel's sum is lost in rounding, and under -inf it is made up. The keys then count.
            highest = bias.amax(-1, keepdim=True)
            is_lost = (highest < -16 / torch.finfo(lse.dtype).eps).squeeze(-1) | highest.isneginf().squeeze(-1)
            weight = torch.where(is_lost, (bias == highest).sum(-1, dtype=lse.dtype), 1)
            lse, out = torch.where(is_lost, highest.squeeze(-1), lse), out.masked_fill(highest.isneginf(), 0)
        top = torch.maximum(self.top[:, :, rows], lse)
        added = weight * (lse - top).exp()
        total = self.weight[:, :, rows] * (self.top[:, :, rows] - top).exp() + added
        share = added / total.masked_fill(total == 0, 1)
        self.out[:, :, rows].lerp_(out.to(share.dtype), share.unsqueeze(-1))
        self.top[:, :, rows], self.weight[:, :, rows] = top, total

    def log_sum_exp(self) -> Tensor:
        return (self.top + self.weight.log()).masked_fill(self.weight == 0, 0)

    def lost_in_rounding(self) -> Tensor:
        """The factor for each query's gradient that makes up for what `log_sum_exp` drops beside a huge bias."""
        return ((self.log_sum_exp() - self.top).exp() / self.weight).masked_fill(self.weight == 0, 1).unsqueeze(-1)


class RingAttention(torch.autograd.Function):
    """`own` is the rank's keys and values, stacked. Only its own shards are saved, so backward goes round again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, own: Tensor, mask: Tensor | None, is_causal: bool, ring: Ring, kernel: CpuKernel
    ) -> Tensor:
        softmax, ctx.states = _Softmax(query), []

        def visit(member: int, pair: Tensor) -> None:
            for rows, _, tile in ring.tiles(member, query, pair, mask, is_causal):
                out, lse, state = kernel.forward(tile)
                softmax.add(rows, out, lse, tile.bias)
                ctx.states.append(state)

        ring.go_round(own, visit)
        out = softmax.out.to(query.dtype)
        # Unlike the formula, fused kernels overrate the gradient of a query whose keys all have a huge bias.
        factor = softmax.lost_in_rounding() if kernel.stands_in_for_formula else None
        ctx.save_for_backward(query, own, mask, out, softmax.log_sum_exp(), factor)
        ctx.options = is_causal, ring, kernel
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, own, mask, out, lse, factor), (is_causal, ring, kernel) = ctx.saved_tensors, ctx.options
        gradient = gradient if factor is None else (gradient * factor).to(gradient.dtype)
        gradient, states = gradient.contiguous(), iter(ctx.states)
        for_query, for_own = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (query, own))
        returning: list[Callable[[], Tensor]] = []

        def collect() -> None:
            if returning:
                for_own.add_(returning.pop()())

        def visit(member: int, pair: Tensor) -> None:
            # The last member's gradient has a tile's time to travel, and its buffers go before the next is made.
            for_pair = functools.cache(
                lambda: for_own if member == ring.me else torch.zeros_like(pair, dtype=lse.dtype)
            )
            for rows, columns, tile in ring.tiles(member, query, pair, mask, is_causal):
                terms = kernel.backward(tile, gradient[:, :, rows], out[:, :, rows], lse[:, :, rows], next(states))
                collect()
                for_query[:, :, rows].add_(terms[0])
                for index in (0, 1):
                    for_pair()[index, :, :, columns].add_(terms[1 + index])
                del terms
            collect()
            if member != ring.me:
                returning.append(ring.start_shift(for_pair().to(own.dtype), member - ring.me, own.shape[3]))

        ring.go_round(own, visit)
        collect()
        return for_query.to(query.dtype), for_own.to(own.dtype), None, None, None, None
