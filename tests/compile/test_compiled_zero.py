"""ZeRO and data parallel buckets under torch.compile."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from compiling import compiled, nodes_before, ops_dispatched_by
from ranks import on_mesh
from shardwise._parallel.zero import saved
from training import Traffic, assert_same, gradients, mlp, rows, train, with_zero


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """The last layer borrows a weight of the first."""

    def __init__(self, layers):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(layers)), nn.Linear(6, 6)
        self.blocks[-1].up.weight = self.blocks[0].up.weight

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


@on_mesh((2,), seconds=300)
@pytest.mark.parametrize(("stage", "scope"), [(2, "model"), (3, "model"), (3, "layers")])
def test_compiled_steps_give_the_same_losses_for_the_same_collectives(mesh, stage, scope):
    def run(mesh, scope):
        model, x = Model(3), rows(torch.linspace(-1, 1, 30).view(5, 6).sin(), mesh)
        optimizer = with_zero(model, mesh, stage)
        torch.compiler.reset()
        for module in {"model": [model], "layers": model.blocks, None: []}[scope]:
            module.compile(backend="aot_eager", fullgraph=stage == 2)
        with torch._dynamo.config.patch(recompile_limit=2):  # the layers share their code
            losses = train(optimizer, lambda: model(x), steps=2)
        with Traffic() as traffic, torch.compiler.set_stance("fail_on_recompile"):
            losses += train(optimizer, lambda: model(x), steps=1)
        assert scope is None or "tanh" not in str(ops_dispatched_by(lambda: model(x)))
        return [*losses, *model.parameters()], [(event.kind, event.nbytes) for event in traffic.events]

    (got, traffic), (_, eager_traffic), (want, _) = run(mesh, scope), run(mesh, None), run(None, None)
    assert_same(got, want, rtol=1e-3, atol=1e-4)
    assert traffic == eager_traffic


@on_mesh((2,), seconds=300)
def test_compiled_layers_keep_no_gathered_weight_and_see_the_compute_dtype(mesh):
    model = sw.fully_shard(Model(3), mesh, "x", compute_dtype=torch.float64)
    x, reference, storages = torch.randn(4, 6), Model(3).double(), []
    model.blocks[1].register_forward_pre_hook(
        torch.compiler.disable(
            lambda block, _: storages.append(weakref.ref(block.down.weight._local.untyped_storage()))
        )
    )
    loss = compiled(model)(rows(x, mesh))
    assert storages[0]() is None
    loss.backward()
    reference(x.double()).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad.float() for p in reference.parameters()])


@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_compiled_optimizer_step(mesh, stage):
    def run(mesh):
        model, x = mlp(1), rows(torch.ones(3, 6), mesh)
        optimizer = with_zero(model, mesh, stage)
        step = compiled(optimizer.step) if mesh else optimizer.step
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            step()
        return model.parameters()

    assert_same(run(mesh), run(None))


class Interrupted(Block):
    """Uses its weights in compiled code, and then in eager code, some of it under `no_grad`."""

    @torch.compiler.disable
    def eagerly(self, x):
        with torch.no_grad():
            self.up.bias.clamp_(-0.2, 0.2)
        self.norm.bias.data = self.norm.bias.data + 0.1
        return x * self.norm.weight + torch._foreach_mul([self.down.bias], 2.0)[0]

    def forward(self, x):
        return super().forward(self.eagerly(super().forward(x)))


@on_mesh((2,), seconds=300)
def test_eager_code_in_a_compiled_layer_reaches_the_weights(mesh):
    def run(mesh):
        torch.manual_seed(0)
        model, x = nn.Sequential(Interrupted(), Interrupted()), rows(torch.randn(5, 6), mesh)
        optimizer = with_zero(model, mesh, 3)
        torch.compiler.reset()
        for block in model if mesh else ():
            block.compile(backend="aot_eager")
        return *train(optimizer, lambda: model(x).square().mean(), steps=2), *model.parameters()

    assert_same(run(mesh), run(None), rtol=1e-3, atol=1e-4)


@on_mesh((2,), seconds=300)
def test_the_weights_of_a_compiled_layer_share_their_nodes(mesh):
    def run(mesh):
        torch.manual_seed(0)
        model, x, seen = nn.Sequential(Block(), Block()), rows(torch.randn(5, 6), mesh), []
        with_zero(model, mesh, 3)
        model[0].up.weight.register_hook(lambda gradient: seen.append(gradient.square().sum()))
        torch.compiler.reset()
        for block in model if mesh else ():
            block.compile(backend="aot_eager")
        loss = model(x).square().mean() + model(x * 2).mean() + model[1].up.weight.square().sum()
        if mesh:
            nodes = nodes_before(loss.grad_fn)
            assert sum(len(node.next_functions) == 6 for node in nodes if "Collect" in node.name()) == 2
        loss.backward()
        (alone,) = torch.autograd.grad(model(x).sum(), [model[1].down.bias])
        return *seen, alone, *gradients(model)

    assert_same(run(mesh), run(None))


@pytest.mark.slow
@on_mesh((2,), seconds=300)
def test_the_next_layer_is_on_its_way_while_a_compiled_one_runs(mesh):
    torch.compiler.reset()
    model, x, started = sw.fully_shard(nn.Sequential(Block(), Block(), Block()), mesh, "x"), torch.randn(4, 6), []

    @torch.compiler.disable
    def note(module, args):
        started.append(traffic.kinds["all_gather"])
        args[0].register_hook(lambda _: started.append(traffic.kinds["all_gather"]))

    for block in model:
        block.compile(backend="aot_eager")
        block.register_forward_pre_hook(note)
    for _ in range(2):
        started.clear()
        with Traffic() as traffic:
            model(rows(x, mesh).requires_grad_() * 1).sum().backward()
    assert started == [2, 3, 3, 5, 6, 6]
    assert all(event.is_async for event in traffic.events if event.kind == "all_gather")


@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_autocast_a_compiled_layer_keeps_no_cast_of_a_weight(mesh, monkeypatch, backend):
    def run(mesh):
        torch.manual_seed(0)
        model, x = nn.Sequential(Block(), Block()), rows(torch.randn(4, 6), mesh)
        with_zero(model, mesh, 3)
        torch.compiler.reset()
        for block in model if mesh else ():
            block.compile(backend=backend)
        with torch.autocast(sw.device().type, torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        return gradients(model)

    sizes, make = [], saved._Kept.__new__
    monkeypatch.setattr(saved._Kept, "__new__", lambda kind, *note: sizes.append(note[0].numel()) or make(kind, *note))
    assert_same(run(mesh), run(None), rtol=0.05, atol=0.02)
    assert sizes and 6 * 8 not in sizes


@pytest.mark.slow
@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("reentrant", [False, True])
def test_compiled_layers_under_checkpointing_with_a_rank_that_has_no_rows(mesh, reentrant):
    def run(mesh):
        torch.manual_seed(0)
        model, batches = nn.Sequential(Block(), Block()), [rows(torch.randn(count, 6), mesh) for count in (4, 1, 4)]
        model[1].up.bias.requires_grad_(False)
        optimizer = with_zero(model, mesh, 3)
        torch.compiler.reset()
        for block in model if mesh else ():
            block.compile(backend="aot_eager")

        def loss():
            x = batches.pop().requires_grad_()
            for block in model:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x.square().mean()

        return *train(optimizer, loss), *model.parameters()

    assert_same(run(mesh), run(None), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("stage", [0, 2])
def test_a_weight_that_compiled_layers_and_eager_code_share(mesh, stage):
    def run(mesh):
        model, x = Model(3), rows(torch.linspace(-1, 1, 30).view(5, 6).sin(), mesh)
        optimizer = with_zero(model, mesh, stage)
        torch.compiler.reset()
        for block in model.blocks if mesh else ():
            block.compile(backend="aot_eager", fullgraph=True)

        def loss():
            with sw.no_sync():
                model(x * 2).backward()
            return model(x) + model.blocks[1].up(x).square().mean()

        return *train(optimizer, loss), *model.parameters()

    assert_same(run(mesh), run(None), rtol=1e-3, atol=1e-4)


@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("is_quiet", [False, True])
def test_compiling_again_while_gradients_accumulate(mesh, stage, is_quiet):
    def run(mesh):
        model, x = mlp(1), torch.linspace(-1, 1, 30).view(5, 6).sin()
        optimizer = with_zero(model, mesh, stage)
        forward = (lambda x: model(x).square().mean()) if mesh is None else compiled(lambda x: model(x).square().mean())
        with sw.no_sync() if is_quiet else contextlib.nullcontext():
            for batch in (rows(x, mesh), rows(x[:3], mesh), x):
                forward(batch).backward()
            with torch.no_grad():
                loss = forward(x)
        forward(rows(x, mesh)).backward()
        optimizer.step()
        return [loss, *model.parameters()]

    assert_same(run(mesh), run(None), rtol=1e-3, atol=1e-4)
