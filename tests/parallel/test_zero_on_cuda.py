"""What ZeRO costs a GPU: kernels, host syncs, and memory that offloading leaves to the host."""

import functools

import pytest
import torch
from torch import nn, optim
from torch.utils._pytree import tree_map_only

import shardwise as sw
from ranks import on_cuda, standin
from training import Mixed, adam, assert_same, mlp, rows, train, with_zero


def local(tensor):
    return tensor.local() if isinstance(tensor, sw.DistTensor) else tensor


@on_cuda((2,))
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_offloaded_state_is_pinned_and_gives_the_same_losses(mesh, stage):
    def run(mesh):
        model = Mixed()
        model.scalar = nn.Parameter(torch.tensor(1.0))
        optimizer, x = with_zero(model, mesh, stage, offload=True), rows(torch.randn(3, 6), mesh)

        def loss_fn():
            with sw.no_sync():
                (model(x) * model.scalar.item()).backward()
            return model(x) + model.scalar.to(x.device).square()

        losses = train(optimizer, loss_fn, steps=2)
        losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).to(x.device))
        optimizer.load_state_dict(tree_map_only(torch.Tensor, torch.clone, optimizer.state_dict()))
        losses += train(optimizer, loss_fn, steps=2)
        if mesh:
            assert all(local(state["exp_avg"]).is_pinned() for state in optimizer.state.values())
            assert all(local(p).is_pinned() if stage == 3 else p.is_cuda for p in model.parameters())
        return [*losses, *(p.detach().to(x.device) for p in model.parameters())]

    assert_same(run(mesh), run(None), rtol=1e-3)


@on_cuda((2,))
@pytest.mark.parametrize("stage", [2, 3])
def test_offloading_with_a_scaler_and_other_optimizers(mesh, stage):
    def run(mesh, make):
        model, scaler = mlp(), torch.amp.GradScaler("cuda", init_scale=64)
        optimizer = with_zero(model, mesh, stage, make, offload=True)
        for step in range(3):
            x = torch.randn(4, 6)
            x[3, 5] = torch.inf if step == 1 else 0
            optimizer.zero_grad()
            scaler.scale(model(rows(x, mesh)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
        return [p.detach().cuda() for p in model.parameters()]

    nesterov = functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True)
    for make in (functools.partial(nesterov, foreach=True), functools.partial(nesterov, fused=True), optim.Adagrad):
        assert_same(run(mesh, make), run(None, make), atol=1e-4)


@on_cuda((2,))
def test_a_meta_model_is_offloaded_once_it_has_values(mesh):
    with torch.device("meta"):
        model = sw.fully_shard(mlp(), mesh, "x", offload=True, compute_dtype=torch.float64)
    model.to_empty(device="cuda").load_state_dict(mlp().state_dict())
    model(rows(torch.ones(2, 6), mesh)).sum().backward()
    reference = mlp()
    reference(torch.ones(2, 6)).sum().backward()
    assert all(p.local().is_pinned() and p.grad.local().is_pinned() for p in model.parameters())
    assert_same([p.grad.cuda() for p in model.parameters()], [p.grad for p in reference.parameters()])


@on_cuda((2,))
def test_a_tie_through_memory_survives_the_move_to_the_device(mesh):
    model = nn.ParameterList([weight := torch.randn(3, 4, device="cpu"), weight.t()])
    sw.parallelize(model, mesh, {})
    assert model[0].is_cuda and model[0].data_ptr() == model[1].data_ptr() and torch.equal(model[1].cpu(), weight.t())


@on_cuda((2, 2))
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (3, False), (2, True), (3, True)])
def test_a_steady_step_waits_for_the_device_only_to_offload(mesh, stage, offload):
    plan = {"0.0": {"column": "y", "parts": 3}, "1.0": {"row": "y", "parts": 3}}
    model, x = sw.parallelize(mlp(), mesh, plan), rows(torch.randn(4, 6), mesh)
    optimizer = with_zero(model, mesh, stage, adam, **{"offload": True} if offload else {})
    train(optimizer, lambda: model(x).square().mean(), steps=4)
    with standin().host_syncs() as syncs:
        train(optimizer, lambda: model(x).square().mean(), steps=1)
    assert sum(syncs.values()) == offload, syncs


@on_cuda((2, 2))
@pytest.mark.parametrize("is_sharded_first", [True, False])
def test_a_pipelines_offloaded_weights_lie_on_the_host_for_all_ranks(mesh, is_sharded_first):
    def run(mesh):
        model, x = mlp(2), torch.randn(4, 6)
        if mesh and is_sharded_first:
            sw.fully_shard(model, mesh, "x", offload=True)
        pipe = mesh and sw.Pipeline(model, mesh, "y")
        if mesh and not is_sharded_first:
            sw.fully_shard(model, mesh, "x", offload=True)
        assert all(p.is_cpu == bool(mesh) for p in model.parameters())
        optimizer, weights = optim.SGD(model.parameters(), 0.1), model.state_dict()
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            pipe.step(lambda model, x: model(x).square().mean(), [rows(x, mesh)]) if pipe else model(
                x
            ).square().mean().backward()
            optimizer.step()
        joined = [
            torch.cat([t.flatten() for t in each]) for each in (weights.values(), [p.grad for p in model.parameters()])
        ]
        return [each.cuda() for each in joined]

    assert_same(run(mesh), run(None), rtol=1e-3)
