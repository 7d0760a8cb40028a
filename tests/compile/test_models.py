"""Compiled models train as on one device, in every way of dividing them."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from compiling import compiled, eager_nodes, nodes_before, ops_dispatched_by
from ranks import on_mesh
from shardwise._autograd import buckets
from small_model import SmallModel
from training import Mixed, Traffic, adam, assert_same, gradients, mlp, rows, train, with_zero

TENSORS = {"blocks.*.gate_up": {"column": "x", "parts": 2}, "blocks.*.down": {"row": "x"}, "embed": {"vocab": "x"}}
SEQUENCE = TENSORS | {"blocks.*": {"inputs": [None, "x", None], "outputs": [None, "x", None]}}


class Chain(nn.Sequential):
    def forward(self, x):  # `compile()` finds nothing to compile in torch's own modules
        return super().forward(x)


def small_model():
    torch.manual_seed(0)
    return SmallModel(), torch.randint(11, (3, 5))


def compile_each(modules, **options):
    torch.compiler.reset()
    for module in modules:
        module.compile(backend="aot_eager", **options)


def compare(build, prepare, mesh, stage=0, shards_rows=False, around=contextlib.nullcontext, **tolerance):
    """Returns the mesh's model and its batch."""
    results = []
    for place in (None, mesh):
        model, batch = build()
        optimizer = with_zero(model, place, stage) if stage else None
        with eager_nodes() as lines:
            if place is not None:
                prepare(model)
            batch = rows(batch, place if shards_rows or stage else None)

            def loss(model=model, batch=batch):
                with around():
                    return model(batch).float().square().mean()

            results.append([*train(optimizer or adam(model.parameters()), loss), *model.parameters()])
    assert_same(results[1], results[0], **tolerance)
    assert not lines
    return model, batch


@on_mesh((2,))
@pytest.mark.parametrize("plan", [pytest.param(TENSORS, marks=pytest.mark.slow), SEQUENCE], ids=["tensors", "sequence"])
def test_plans(mesh, plan):
    model, ids = compare(small_model, lambda m: compile_each([sw.parallelize(m, mesh, plan)], fullgraph=True), mesh)
    assert not ops_dispatched_by(lambda: model(ids))


@pytest.mark.slow
@on_mesh((2,))
def test_checkpointing_and_autocast(mesh):
    def prepare(model):
        for block in sw.parallelize(model, mesh, SEQUENCE).blocks:
            block.forward = lambda x, run=block.forward: checkpoint(run, x, use_reentrant=False)
        compile_each([model], fullgraph=True)

    compare(small_model, prepare, mesh)
    compare(
        small_model,
        prepare,
        mesh,
        around=lambda: torch.autocast(sw.device().type, torch.bfloat16),
        rtol=0.05,
        atol=0.05,
    )


@on_mesh((2,))
def test_data_parallel_gradients_share_buckets_and_heed_no_sync(mesh):
    reference, model, x = mlp(), mlp(), torch.randn(5, 6)
    run = compiled(model, fullgraph=True)
    with Traffic() as traffic:
        with sw.no_sync():
            run(rows(x, mesh)).sum().backward()
        run(rows(x, mesh)).sum().backward()
    (2 * reference(x).sum()).backward()
    assert_same(gradients(model), gradients(reference))
    assert traffic.kinds == {"all_reduce": 1}


@on_mesh((2,))
def test_buckets_leave_while_a_compiled_backward_runs(mesh, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 300)
    reference, model, x, seen = mlp(4), mlp(4), torch.randn(5, 6), []
    batch = rows(x, mesh).requires_grad_()
    with Traffic() as traffic:
        first = batch * 1
        first.register_hook(lambda _: seen.append(len(traffic.events)))
        result = compiled(model, fullgraph=True)(first)
        result.sum().backward()
    reference(x).sum().backward()
    assert_same(gradients(model), gradients(reference))
    programs = [node for node in nodes_before(result.grad_fn) if node.name() == "CompiledFunctionBackward"]
    assert len(programs) == 2 and seen[0] >= 1


@pytest.mark.slow
@on_mesh((2,))
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_zero_with_tied_frozen_and_unused_weights(mesh, stage):
    compare(lambda: (Mixed(), torch.randn(5, 6)), lambda m: compile_each([m]), mesh, stage, shards_rows=True)


@pytest.mark.slow
@on_mesh((2,))
def test_a_compiled_optimizer_step(mesh):
    results = []
    for place in (None, mesh):
        model, x = mlp(2), torch.randn(5, 6)
        if place is not None:
            sw.parallelize(model, mesh, {"0.0": {"column": "x"}})
        optimizer = adam(model.parameters())
        if place is not None:
            optimizer.step = compiled(optimizer.step)
        with eager_nodes() as lines:
            losses = train(optimizer, lambda: model(rows(x, place)).square().mean(), 4)  # noqa: B023
        results.append([*losses, *model.parameters()])
    assert_same(results[1], results[0])
    assert not lines
    model(rows(x, mesh)).sum().backward()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert any("Torch-Compiled Region" in event.name for event in profile.events())
    assert not [op for op in ops_dispatched_by(optimizer.step) if "lerp" in op or "addcdiv" in op]


@on_mesh((2,))
def test_a_new_hook_or_mode_recompiles(mesh):
    model = nn.Sequential(nn.Sequential(nn.Identity(), nn.Dropout(1.0))).eval()
    x, run = rows(torch.ones(4), mesh), compiled(model, fullgraph=True)
    assert run(x).sum() == 4
    model[0][0].register_forward_hook(lambda module, args, result: result * 2)
    assert run(x).sum() == 8
    model.train()
    assert run(x).sum() == 0


@pytest.mark.slow
@on_mesh((2,))
def test_batch_norm_keeps_its_statistics(mesh):
    def build():
        torch.manual_seed(0)
        return Chain(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Tanh()), torch.randn(5, 2, 6)

    model, x = compare(build, lambda model: compile_each([model], fullgraph=True), mesh, shards_rows=True, atol=1e-4)
    reference = build()[0]
    train(adam(reference.parameters()), lambda: reference(x.full()).square().mean())
    assert_same(model.buffers(), reference.buffers(), atol=1e-4)


@pytest.mark.slow
@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("stage", [0, 3], ids=["tensors", "zero"])
def test_lora(mesh, stage):
    import peft

    def run(mesh):
        model, ids = small_model()
        if mesh and not stage:
            sw.parallelize(model, mesh, TENSORS)
        torch.manual_seed(1)
        options = peft.LoraConfig(r=2, target_modules=["gate_up", "down"], init_lora_weights=False)
        model = peft.inject_adapter_in_model(options, model)
        optimizer = with_zero(model, mesh, stage) if stage else adam(model.parameters())
        compile_each(model.blocks if mesh else [], fullgraph=not stage)
        ids = rows(ids, mesh if stage else None)
        with eager_nodes() as lines:
            losses = train(optimizer, lambda: model(ids).square().mean())
        assert not lines
        return *losses, *model.parameters()

    assert_same(run(mesh), run(None), rtol=1e-3, atol=1e-4)
