"""One `Pipeline.step`: this rank's passes in the timetable's order, and the end, at which the stages agree."""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._autograd import buckets, no_sync
from shardwise._comm import collectives, error_sync, lineage, mailbox, store, world
from shardwise._parallel.pipeline import adoption, outcomes, placeholders, reads, schedules
from shardwise._parallel.pipeline.coroutine import Coroutine
from shardwise._parallel.pipeline.courier import NOW
from shardwise._parallel.pipeline.inputs import Inputs
from shardwise._parallel.pipeline.outcomes import Findings, Outcome
from shardwise._parallel.pipeline.overlap import Overlap, Verdicts
from shardwise._parallel.pipeline.progress import Progress, passes
from shardwise._parallel.pipeline.schedules import Pass
from shardwise._parallel.pipeline.stages import Stages
from shardwise._parallel.pipeline.step_router import Crossing, Microbatch, StepRouter
from shardwise._parallel.pipeline.weight_grads import WeightGrads
from shardwise._reshard.run import in_order
from shardwise._tensor.dist_tensor import DistTensor, local_of
from shardwise._tensor.links import ensure_reduced

_SECONDS_FOR_A_STAGE_TO_FAIL = 20.0


class StepRunner:
    def __init__(
        self,
        stages: Stages,
        schedule: str,
        verdicts: Verdicts,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any],
        microbatches: Sequence[Any],
    ) -> None:
        self._stages, self._model, self._loss_fn, self._microbatches = stages, model, loss_fn, microbatches
        trains = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        self._overlap = Overlap(verdicts, model, loss_fn, microbatches) if stages.turns > 1 else None
        self._overlaps = self._overlap is not None and self._overlap.is_on
        self._table = schedules.timetable(
            schedule, stages.ranks, stages.turns, len(microbatches), trains, self._overlaps
        )
        self._router = StepRouter(stages, trains, self._table, self._overlap)
        self._router.models[id(model)] = model
        mine = [each for each in self._table.passes if stages.is_mine(each.stage)]
        self._last_passes = {each.microbatch: each for each in mine}
        self._last_pass, self._first_number = mine[-1], passes().begun
        self._inputs = Inputs(microbatches, stages)
        self._alive: dict[int, Microbatch] = {}
        self._halves: dict[int, WeightGrads] = {}
        self._total = torch.zeros((), dtype=torch.float64, device=world.device())
        self._loss_dtype = torch.get_default_dtype()
        self._reads = reads.take_counts()

    def run(self) -> Tensor:
        with outcomes.interrupts_held_back() as is_interrupted:
            try:
                for each in self._table.passes:
                    self._run_pass(each)
                self._router.courier.catch_up(NOW)
            except BaseException as error:
                self._abandon(error)
                return self._finish(error, is_interrupted)
            return self._finish(None, is_interrupted)

    def _run_pass(self, this: Pass) -> None:
        if not self._stages.is_mine(this.stage):
            if this.kind in ("backward", "inputs") and this.stage and self._stages.is_mine(this.stage - 1):
                self._expect_gradients(this)
            return
        if this.kind == "forward":
            self._forward(this)
        else:
            self._backward(this)
        self._router.enter(Microbatch(0))
        if this == self._last_passes[this.microbatch]:
            del self._alive[this.microbatch]

    # ---- forward

    def _forward(self, this: Pass) -> None:
        router, stages = self._router, self._stages
        if this.stage < stages.ranks:
            self._alive[this.microbatch] = current = Microbatch(this.microbatch)
            current.coroutine = Coroutine(functools.partial(self._compute_loss, current)) if self._overlaps else None
        router.enter(current := self._alive[this.microbatch])
        if self._overlaps:
            router.courier.catch_up(self._table.starts[this])
        if this.stage >= stages.ranks and not stages.position:
            before = self._table.handovers[this._replace(stage=this.stage - 1)]
            router.courier.catch_up(before, stages.partner(this.stage - 1))
        with router.forward_pass(), router.courier.ahead_of_collectives(stages.grids[stages.position]):
            if current.coroutine is None:
                self._compute_loss(current)
            else:
                current.coroutine.resume()
        if self._overlap is not None and (current.coroutine is None or current.coroutine.is_done):
            self._overlap.check(is_midway=False)

    def _compute_loss(self, current: Microbatch) -> None:
        stages, overlap = self._stages, self._overlap
        with contextlib.nullcontext() if overlap is None or overlap.effect else overlap.effects.watching():
            loss = self._loss_fn(self._model, self._microbatches[current.index])
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{list(loss.shape)} {loss.dtype}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"loss_fn returned {found}; it must return a floating-point tensor with one element")
        if self._router.trains and not loss.requires_grad:
            raise RuntimeError("the loss does not require grad; to evaluate, call step under torch.no_grad()")
        loss, self._loss_dtype = loss.reshape(()), loss.dtype
        shard, holder = local_of(ensure_reduced(loss) if isinstance(loss, DistTensor) else loss), stages.holder_of(loss)
        if collectives.has_values(shard):
            current.losses[stages.position if holder is None else holder] = shard
            if holder is not None or not stages.position:
                self._total += shard.detach()
        current.made.clear()

    # ---- backward

    def _expect_gradients(self, theirs: Pass) -> None:
        router, peer = self._router, self._stages.partner(theirs.stage)

        def receive(crossing: Crossing, like: Any) -> None:
            crossing.collect(crossing.back(router.mailbox.receive, peer, like.shape, like.dtype, like.device))

        for crossing in self._alive[theirs.microbatch].crossings:
            if crossing.receiver == theirs.stage:
                errand = functools.partial(receive, crossing, crossing.root)
                router.courier.expect(self._table.handovers[theirs], peer, errand)

    def _backward(self, this: Pass) -> None:
        router, stages = self._router, self._stages
        router.enter(current := self._alive[this.microbatch])
        router.courier.catch_up(self._table.starts[this])
        if this.kind == "weights":
            with self._in_backward(this):
                self._halves.pop(this.microbatch).run_second_half()
            return
        for kind in ("backward", "inputs"):
            if (moment := self._table.handovers.get(Pass(kind, this.microbatch, this.stage + 1))) is not None:
                router.courier.catch_up(moment, stages.partner(this.stage + 1))
        received = [crossing for crossing in current.crossings if crossing.receiver == this.stage]
        roots, seeds = self._take_roots(current, this.stage)
        with self._in_backward(this):
            if this.kind == "inputs":
                self._halves[this.microbatch] = halves = WeightGrads()
                halves.run_first_half(roots, seeds, [c.anchor for c in received if c.anchor is not None])
            elif roots:
                torch.autograd.backward(roots, seeds)
        for crossing in received:
            if not stages.is_mine(crossing.sender):
                gradient, crossing.gradient, peer = crossing.gradient, None, stages.partner(crossing.sender)
                sent = None if gradient is None else in_order(gradient, None, copy=True)  # it may alias a `.grad`
                errand = functools.partial(crossing.back, router.mailbox.send, peer, sent)
                router.courier.send(self._table.handovers[this], peer, errand)

    def _take_roots(self, current: Microbatch, stage: int) -> tuple[list[Tensor], list[Tensor]]:
        roots, seeds = [], []
        for crossing in [crossing for crossing in current.crossings if crossing.sender == stage]:
            if crossing.root is not None and crossing.gradient is not None:
                roots.append(crossing.root)
                seeds.append(crossing.gradient)
            crossing.root = crossing.gradient = None
        if (loss := current.losses.pop(stage, None)) is not None:
            roots.append(loss)
            seeds.append(torch.full_like(loss, 1 / len(self._microbatches)))
        return roots, seeds

    @contextlib.contextmanager
    def _in_backward(self, this: Pass) -> Iterator[None]:
        router, is_last = self._router, this == self._last_pass
        quiet = contextlib.nullcontext() if is_last else no_sync.no_sync()
        router.is_private, router.backward_stage = True, this.stage
        try:
            with router.running(), quiet, torch.autocast(world.device().type, enabled=False):
                yield
        finally:
            router.is_private, router.backward_stage = False, None
        if is_last and not no_sync.is_quiet():
            buckets.send_held_gradients()  # if the last pass reached no parameter

    # ---- the end, which all ranks reach together

    def _abandon(self, error: BaseException) -> None:
        stages, router = self._stages, self._router
        for microbatch in reversed(self._alive.values()):
            if microbatch.coroutine is not None:
                microbatch.coroutine.cancel()
        self._alive.clear()
        self._halves.clear()
        router.enter(Microbatch(0))
        last = self._first_number + len(self._microbatches) * stages.turns
        router.report(Progress(last, last, has_failed=True))
        # The rest of this stage may be waiting for this rank in a collective. Then only its exit can end the job.
        mates = stages.grids[stages.position].ranks
        if isinstance(error, mailbox.PeerStopped):
            # In torch 2.11 a checkpoint that it has interrupted goes on taking saved tensors until its frame is freed.
            traceback.clear_frames(error.__traceback__)
        elif not store.meet(mates, _SECONDS_FOR_A_STAGE_TO_FAIL):
            raise error

    def _finish(self, error: BaseException | None, is_interrupted: threading.Event) -> Tensor:
        stages, router = self._stages, self._router
        parameters = list({id(p): p for model in router.models.values() for p in model.parameters()}.values())
        has_news = router.lessons.has_any() or router.adoptions.has_any() or (stages.turns > 1 and not self._overlaps)
        adopted = router.adoptions.survivors()
        try:
            router.mailbox.close()
            found = mailbox.pass_along(
                self._outcome(error, is_interrupted.is_set(), parameters, set(adopted)), stages.partners
            )
        except RuntimeError:  # another stage is stalled or dead, which must not hide what happened first
            if error is None or isinstance(error, mailbox.PeerStopped):
                raise
            raise error from error.__cause__
        passes().begun = self._first_number + max(outcome.microbatches for outcome in found) * stages.turns
        has_failed = any(each.error is not None or each.microbatches != len(self._microbatches) for each in found)
        findings = outcomes.agreed([outcome.findings for outcome in found])
        if has_news and not has_failed:
            findings = outcomes.agreed(collectives.gather_objects(findings, stages.grids[stages.position].ranks))
        for index, tensor in adopted.items():
            adoption.give_back(tensor, not has_failed and index in findings.adopted)
        if has_failed and self._overlap is not None:
            self._overlap.forget()
        outcomes.raise_any_failure(error, found, stages.partners)

        router.lessons.keep(findings.skippable)
        if router.trains:
            have_gradients = set().union(*(outcome.have_gradients for outcome in found))
            placeholders.show_gradients([parameters[index] for index in sorted(have_gradients)])
            router.shared_params.return_gradients(set().union(*(outcome.shared_gradients for outcome in found)))
        with lineage.carrying(self._inputs.carried()):
            collectives.all_reduce(self._total, stages.partners)
        if self._overlap is not None:
            self._overlap.conclude(findings.effect)
        if any(outcome.is_interrupted for outcome in found):
            is_interrupted.set()
        reads.compare_counts([outcome.reads for outcome in found], stages.partners)
        return (self._total / len(self._microbatches)).to(self._loss_dtype)

    def _outcome(
        self, error: BaseException | None, is_interrupted: bool, parameters: list[nn.Parameter], adopted: set[int]
    ) -> Outcome:
        stages, router, count = self._stages, self._router, len(self._microbatches)
        if error is not None:
            return Outcome(error_sync.portable(error), count, False, set(), set(), Findings(set(), set(), None), {})
        mine = [(index, p) for index, p in enumerate(parameters) if stages.is_mine(stages.holder_of(p))]
        have_gradients = {index for index, parameter in mine if placeholders.has_gradient(parameter)}
        findings = Findings(router.lessons.good(), adopted, None if self._overlap is None else self._overlap.effect)
        shared = router.shared_params.with_gradients()
        return Outcome(None, count, is_interrupted, have_gradients, shared, findings, self._reads)
