"""Run an op by its rule: reshard the inputs, call the kernel on the shards, and give the results their layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise._comm import collectives, observer, world
from shardwise._dispatch import large_gathers, refusals, reshard_cache
from shardwise._dispatch.fallback import Fallback
from shardwise._dispatch.results import Results
from shardwise._internals import version_of
from shardwise._reshard.run import my_coordinate, my_peers
from shardwise._rules.call import Call, Op
from shardwise._rules.infer import Inference
from shardwise._rules.rule import LocalShards, Operand, Rule
from shardwise._tensor import non_member, tracing
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import Mirror, note_write
from shardwise._tensor.reshard import Reshard
from shardwise._tensor.spec import Spec


class RulePlan:
    """The plan of a call that has a rule: its reshards, its kernel and the specs of its results."""

    def __init__(
        self,
        call: Call,
        rule: Rule,
        inference: Inference,
        specs: list[Spec],
        operands: list[Operand],
        written: list[int],
    ) -> None:
        self.rule, self.specs, self.written = rule, specs, written
        self.grid = grid = specs[0].layout.grid
        self.results = Results(call.op, rule, inference, specs)
        self.kernel: Callable[..., Any] = call.op.func
        if grid.coordinate(world.rank()) is None:
            self.kernel = non_member.following_autocast(non_member.substitutes.get(call.op.spelling.key, self.kernel))
        if rule.local is not None and (inference.shardings or rule.metas):
            self.kernel = rule.local(
                LocalShards(self.kernel, inference.shardings, inference.sizes, my_coordinate(grid))
            )

        has_empty = any(layout.thinnest == 0 for layout in inference.inputs)
        self.reshards: dict[int, Reshard] = {}
        for position, (spec, needed, arriving) in enumerate(zip(specs, inference.inputs, inference.gradients)):
            is_differentiable = spec.dtype.is_floating_point or spec.dtype.is_complex
            if spec.layout is needed and (arriving is needed or not is_differentiable) and not rule.needs_copy:
                continue
            reshard = Reshard(spec.layout, needed, arriving, None if rule.is_view else spec.order, has_empty)
            if rule.needs_copy or not reshard.forward.is_empty or (is_differentiable and not reshard.is_idle):
                self.reshards[position] = reshard
        self.gathers = [
            observer.Gather(call.op.title, reshard.source, reshard.target, is_fallback=False)
            for reshard in self.reshards.values()
            if reshard.source.sharded_axes - reshard.target.sharded_axes
        ]
        self.repeated = [
            (gather, spec.dtype)
            for gather in self.gathers
            for spec in specs
            if spec.layout is gather.source and gather.source.sharded_axes - inference.axes
        ]
        self.voters = _voters(rule, operands, inference) if rule.checked else None
        self.reports = call.op.has_user_rule and non_member.has_non_members(grid)
        # Only a schema says what an op writes, so any other code of a user's has to be watched.
        self.watches_writes = call.op.has_user_rule and not isinstance(call.op.spelling.key, str)
        self.has_succeeded = False

    def __call__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor], *_: Any) -> Any:
        call = Call(op, args, kwargs, tensors)
        if observer.active:
            for gather in self.gathers:
                observer.announce(gather)
        for gather, dtype in () if self.has_succeeded else self.repeated:
            large_gathers.warn(gather, dtype)
        shards, mirrors = self._prepare(call.tensors)
        versions = list(map(version_of, shards)) if self.watches_writes else None
        args, kwargs = call.with_tensors(shards)
        run = functools.partial(self.kernel, *args, **kwargs)
        if self.reports:
            run = functools.partial(non_member.run_and_report, call.op.title, self.grid, shards, self.written, run)
        try:
            result = self._run_and_vote(run, shards[0]) if self.voters else run()
        except _FailedSomewhere:
            # Full tensors raise one device's error, with global indices, on every rank.
            return Fallback(call, self.grid).run_on_members(call)
        except (RuntimeError, ValueError, IndexError) as error:
            if not self.has_succeeded and call.op.is_torchs and tracing.current is None:
                refusals.raise_with_global_shapes(call, error)
            raise
        for position in self.written if versions is None else self._found_written(call, shards, versions):
            tensor = call.tensors[position]
            if position in mirrors:
                mirrors[position].write_back()
            elif isinstance(tensor, DistTensor):
                note_write(tensor._local, tensor._link)
        wrapped = self.results.wrap(call, shards, self.reshards, result)
        self.has_succeeded = True
        return wrapped

    def _prepare(self, tensors: list[Tensor]) -> tuple[list[Tensor], dict[int, Mirror]]:
        shards, mirrors = list(map(local_of, tensors)), {}
        for position in self.written:
            link = getattr(tensors[position], "_link", None)
            if isinstance(link, Mirror):
                link.check_writable(shards[position])
        for position, reshard in self.reshards.items():
            source, shard = tensors[position], shards[position]
            is_written = position in self.written
            is_private = is_written or self.rule.is_view or (self.watches_writes and not reshard.forward.is_empty)
            shards[position] = (
                reshard(shard, fresh=True) if is_private else reshard_cache.resharded(source, shard, reshard)
            )
            if is_private and not self.rule.is_view:
                base = source if isinstance(source, DistTensor) else wrap(source, self.specs[position])
                mirrors[position] = Mirror(base, shards[position], reshard.target)
            if is_written:
                mirrors[position].check_writable(shard)
        return shards, mirrors

    def _found_written(self, call: Call, shards: list[Tensor], versions: list[int]) -> list[int]:
        written = [position for position, shard in enumerate(shards) if version_of(shard) != versions[position]]
        inference = self.results.inference
        for position in written:
            if inference.inputs[position].sharded_axes != inference.axes:
                raise RuntimeError(
                    f"{call.op.title} wrote to its tensor argument {position}, which its rule '{self.rule}' leaves "
                    "replicated while the work is divided; list the factors that this argument lacks in whole="
                )
        return written

    def _run_and_vote(self, run: Callable[[], Any], sample: Tensor) -> Any:
        # A CUDA kernel's assertion ends its process, and so the job; waiting to see would stall the stream.
        # Compiled code fails in its own way too.
        can_raise = sample.is_cpu or self.rule.raises_on_gpu
        if not (can_raise and collectives.has_values(sample)) or tracing.current is not None:
            return run()
        result, failed = None, False
        try:
            result = run()
        except (RuntimeError, ValueError, IndexError):
            failed = True
        if collectives.any_rank(failed, self.voters or ()):
            raise _FailedSomewhere
        return result


def _voters(rule: Rule, operands: list[Operand], inference: Inference) -> collectives.Ranks | None:
    checked = [inference.inputs[i] for i, operand in enumerate(operands) if operand in rule.checked]
    axes = sorted({axis for layout in checked for axis in layout.sharded_axes})
    return my_peers(checked[0].grid, axes) if axes else None


class _FailedSomewhere(Exception):
    pass
