"""From a kernel's local results to DistTensors with one device's shapes, strides and aliasing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._autograd import second_graph
from shardwise._layout.grid import Coordinate
from shardwise._layout.layout import Layout
from shardwise._layout.strides import Order, is_dense, order_of
from shardwise._reshard.run import in_order, my_coordinate, my_peers
from shardwise._rules.call import Call, Op
from shardwise._rules.infer import Inference
from shardwise._rules.rule import Each, Rule
from shardwise._tensor.dist_tensor import DistTensor, Link, wrap
from shardwise._tensor.links import Mirror, PartialLink, ensure_reduced, resolve_together
from shardwise._tensor.reshard import Reshard
from shardwise._tensor.spec import Fit, Spec
from shardwise._utils.trees import leaves, replace_leaves


def terms_of(op: Op, rule: Rule, result: Any) -> list[int]:
    """For each tensor of a result, the index of the rule's output that describes it."""
    declared = rule.outputs
    if len(declared) == 1 and type(result) is Tensor:
        return [0]
    groups = [len(leaves(Tensor, item)) for item in (result if isinstance(result, tuple | list) else [result])]
    count = sum(groups)
    if len(declared) == 1 and (isinstance(declared[0], Each) or isinstance(result, list)):
        return [0] * count
    if len(groups) != len(declared):
        groups = [size for size in groups if size]
    if len(groups) == len(declared):
        return [term for term, size in enumerate(groups) for _ in range(size)]
    if count == len(declared):
        return list(range(count))
    raise ValueError(
        f"{op.title} returned {count} tensors, but its rule '{rule}' describes {len(declared)}; "
        "give one term for each, or [term] for a list"
    )


def output_layout(op: Op, rule: Rule, inference: Inference, term: int, shard: Tensor, place: Coordinate) -> Layout:
    """The sizes of sharded dims follow from the rule, and those of other dims from the shard."""
    shardings, partial = inference.outputs[term]
    if shard.ndim == len(shardings):
        shape = [
            math.prod(factor.size for factor in sharding) if sharding else size
            for sharding, size in zip(shardings, shard.shape)
        ]
        layout = Layout(inference.inputs[0].grid, shape, shardings, partial, rule.reduction)
        if layout.local_shape(place) == shard.shape:
            return layout
    raise ValueError(
        f"{op.title} returned a shard of shape {list(shard.shape)}, which does not fit its rule "
        f"'{rule}' for inputs {inference.inputs}; mend the rule"
    )


class Results:
    """The outputs of one plan. Their specs are worked out from the first results, and then only confirmed."""

    def __init__(self, op: Op, rule: Rule, inference: Inference, specs: list[Spec]) -> None:
        self.op, self.rule, self.inference, self.specs = op, rule, inference, specs
        self.grid = specs[0].layout.grid
        self._seen: dict[int, tuple[object, Spec]] = {}
        self._predicted: list[Order] | None = None
        self._summing = [my_peers(self.grid, out.partial) if out.partial else None for out in inference.outputs]
        self.are_complete = not any(self._summing)
        self._new_sums = [[a for a in out.partial if a not in inference.passed_through] for out in inference.outputs]
        # The dtype, strides and shape of the last lone result that needed nothing but wrapping, and its spec.
        self.usual: tuple[Any, Any, Any, Any] = (None, None, None, None)

    def wrap_usual(self, result: Any) -> DistTensor | None:
        """For a result that is none of the operands. None if it is not like the last."""
        dtype, strides, shape, spec = self.usual
        if type(result) is Tensor and result.dtype is dtype and result.stride() == strides and result.shape == shape:
            return wrap(result, spec) if self.are_complete else self._partial(result, spec, 0)
        return None

    def wrap(self, call: Call, shards: list[Tensor], reshards: Mapping[int, Reshard], result: Any) -> Any:
        if result is not shards[0] and (wrapped := self.wrap_usual(result)) is not None:
            return wrapped
        found = leaves(Tensor, result)
        if not found:
            return result
        view_link = self._link_to(call, shards, reshards, 0) if self.rule.is_view else None
        outputs: list[Tensor] = []
        for index, (shard, term) in enumerate(zip(found, terms_of(self.op, self.rule, result), strict=True)):
            same = next((position for position, given in enumerate(shards) if given is shard), None)
            if self.rule.is_view:
                outputs.append(wrap(shard, self._view_spec(index, term, shard, bool(reshards)), view_link))
            elif same is not None and not self.inference.outputs[term].partial:
                outputs.append(call.tensors[same])
            else:
                outputs.append(self._new_tensor(call, shards, reshards, result, index, term, shard))
        if not self.are_complete:
            partial = [t for t in outputs if isinstance(t, DistTensor) and self._is_urgent(t)]
            purpose = f"{getattr(self.op.func, '__name__', 'an op')} of {list(self.specs[0].shape)}" if partial else ""
            resolve_together([t._link for t in partial if isinstance(t._link, PartialLink)], purpose)
            for tensor in partial:
                ensure_reduced(tensor)
        return outputs[0] if result is found[0] else replace_leaves(Tensor, result, outputs)

    def _link_to(self, call: Call, shards: list[Tensor], reshards: Mapping[int, Reshard], position: int) -> Link | None:
        """The link of a result that aliases the shard of this operand."""
        source = call.tensors[position]
        if not isinstance(source, DistTensor):
            return None
        if position in reshards and (self.rule.is_view or not reshards[position].forward.is_empty):
            return Mirror(ensure_reduced(source), shards[position], reshards[position].target)
        return source._link

    def _new_tensor(
        self,
        call: Call,
        shards: list[Tensor],
        reshards: Mapping[int, Reshard],
        result: Any,
        index: int,
        term: int,
        shard: Tensor,
    ) -> DistTensor:
        output = self.inference.outputs[term]
        alias = next((i for i, given in enumerate(shards) if _internals.same_storage(given, shard)), None)
        if alias is not None and (output.partial or self.rule.metas):
            shard, alias = shard.clone(), None  # a partial sum owns its storage, and a copy is one on every rank
        spec = self._spec(call, index, term, shard)
        if alias is not None:
            loose = Spec(spec.layout, spec.strides, spec.dtype, fit=Fit.LOOSE)
            return wrap(shard, loose, self._link_to(call, shards, reshards, alias))
        if spec.fit is Fit.DENSE and not (spec.odd_strides is None and shard.is_contiguous()):
            shard = in_order(shard, spec.order)
        # A user's op may alias an input in one call and not in the next.
        if result is shard and not (self.op.has_user_rule or (output.partial and self._is_urgent(shard))):
            self.usual = (shard.dtype, shard.stride(), shard.shape, spec)
        return self._partial(shard, spec, term) if output.partial else wrap(shard, spec)

    def _is_urgent(self, partial: Tensor) -> bool:
        """Reading a scalar must be local, or `if rank == 0: print(loss)` would hang."""
        return not partial.ndim or self.rule.reduction != "sum"

    def _partial(self, shard: Tensor, spec: Spec, term: int) -> DistTensor:
        if self._new_sums[term] and shard.requires_grad:
            if self.rule.reduction != "sum":
                raise RuntimeError(f"{self.op.title}: a {self.rule.reduction} over ranks has no gradient; detach it")
            second_graph.note_term(shard, self.grid, self._new_sums[term])
        return wrap(shard, spec, PartialLink(shard, spec.layout, self._summing[term]))

    def _view_spec(self, index: int, term: int, shard: Tensor, was_resharded: bool) -> Spec:
        seen = self._seen.get(index)
        if seen is None:
            meta = self.rule.metas[index]
            fit = Fit.LOOSE if was_resharded else self.specs[0].fit
            seen = self._seen[index] = (None, Spec.like(meta, self._layout(term, shard), fit))
        return seen[1]

    def _spec(self, call: Call, index: int, term: int, shard: Tensor) -> Spec:
        signature, seen = (shard.dtype, shard.stride(), shard.shape, term), self._seen.get(index)
        if seen is None or seen[0] != signature:
            seen = self._seen[index] = (signature, self._new_spec(call, index, self._layout(term, shard), shard))
        return seen[1]

    def _layout(self, term: int, shard: Tensor) -> Layout:
        return output_layout(self.op, self.rule, self.inference, term, shard, my_coordinate(self.grid))

    def _new_spec(self, call: Call, index: int, layout: Layout, shard: Tensor) -> Spec:
        """All ranks must arrive at the same strides, and a thin shard does not show the order of its dims."""
        rule, worst_fit = self.rule, max(spec.fit for spec in self.specs)
        if rule.metas:
            return Spec(layout, rule.metas[index].stride(), shard.dtype)
        if (
            not self.inference.shardings
            and worst_fit is not Fit.LOOSE
            and not any(s.layout.sharded_axes for s in self.specs)
        ):
            return Spec.like(shard, layout)
        is_thick = all(each.thinnest > 1 for each in (*self.inference.inputs, layout))
        if is_thick and worst_fit <= (Fit.GAPS if rule.orderly else Fit.DENSE):
            order = None if shard.is_contiguous() else order_of(shard.shape, shard.stride())
            return Spec.dense(layout, shard.dtype, order)
        if hinted := rule.order or (rule.cpu_order if shard.is_cpu else None):
            return Spec.dense(layout, shard.dtype, hinted)
        if rule.orderly and all(is_dense(spec.shape, spec.strides) for spec in self.specs):
            return Spec.dense(layout, shard.dtype)
        if self._predicted is None:
            self._predicted = self._orders_on_meta(call) if self.op.is_torchs else []
        predicted = self._predicted[index] if index < len(self._predicted) else ()
        return Spec.dense(layout, shard.dtype, predicted if len(predicted) == shard.ndim else None)

    def _orders_on_meta(self, call: Call) -> list[Order]:
        args, kwargs = call.with_tensors([spec.operand().meta for spec in self.specs])
        try:
            with torch.no_grad():
                return [order_of(t.shape, t.stride()) for t in leaves(Tensor, self.op.func(*args, **kwargs))]
        except Exception:  # no meta kernel, or one that is stricter than the real one
            return []
