"""What holds for every ZeRO stage, and shard_optimizer."""

import contextlib
import copy
import cProfile
import functools
import itertools
import pstats

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

import compare
import shardwise as sw
from ranks import on_cpu, on_mesh
from shardwise._autograd import buckets
from shardwise._comm import background, simulation
from small_model import SmallModel
from training import (
    Mixed,
    Traffic,
    adam,
    assert_same,
    full,
    gradients,
    is_sharded_along_x,
    mlp,
    replicate,
    rows,
    train,
    with_zero,
)

every_stage = pytest.mark.parametrize("stage", [1, 2, 3])


def squares(model, mesh, count=4):
    x = rows(torch.randn(count, 6), mesh)
    return lambda: model(x).square().mean()


@on_mesh((2,), (3,))
@every_stage
def test_tied_frozen_unused_and_mixed_weights(mesh, stage):
    def run(mesh):
        model = Mixed()
        optimizer = with_zero(model, mesh, stage)
        losses = train(optimizer, squares(model, mesh, count=2))
        if mesh:
            assert set(optimizer.state) == {p for p in model.parameters() if p.grad is not None}
            for p, state in optimizer.state.items():
                assert is_sharded_along_x(state["exp_avg"]) and state["exp_avg"].shape == p.shape
                assert (is_sharded_along_x(p.grad), is_sharded_along_x(p)) == (stage >= 2, stage == 3)
        return [*losses, *model.parameters(), *gradients(model)]

    assert_same(run(mesh), run(None), rtol=1e-3)


@on_mesh((2, 2))
@every_stage
def test_over_tensor_parallelism_with_clipping_and_accumulation(mesh, stage):
    plan = {"blocks.*.gate_up": {"column": "y", "parts": 2}, "blocks.*.down": {"row": "y"}, "embed.weight": ["y", None]}

    def run(mesh):
        torch.manual_seed(0)
        model, seen = SmallModel(), []
        optimizer = with_zero(sw.parallelize(model, mesh, plan) if mesh else model, mesh, stage)
        for set_to_none in (False, True, False):
            for context in (sw.no_sync, contextlib.nullcontext):
                with context():
                    model(rows(torch.randint(11, (3, 5)), mesh)).backward()
            for parameter in model.parameters():
                parameter.grad /= 2
                assert not mesh or is_sharded_along_x(parameter.grad) == (stage > 1)
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return [*seen, *model.parameters()]

    assert_same(run(mesh), run(None), atol=1e-4)


@on_mesh((2, 2))
@every_stage
@pytest.mark.parametrize("batch_dims", [("y", "x"), "y", None], ids=str)
def test_beside_a_replicated_mesh_dim(mesh, stage, batch_dims):
    def run(mesh):
        model, x = mlp(), torch.randn(5, 6)
        x = sw.shard_tensor(x, mesh, [batch_dims, None]) if mesh else x
        return [*train(with_zero(model, mesh, stage), lambda: model(x).square().mean()), *model.parameters()]

    assert_same(run(mesh), run(None))


@on_mesh((2, 2))
@every_stage
def test_along_two_mesh_dims_on_top_of_a_plan_that_uses_one(mesh, stage):
    def run(mesh, batch_dims):
        model, x, seen = mlp(), torch.randn(5, 6), []
        if mesh:
            x = sw.shard_tensor(x, mesh, [batch_dims, None])
            sw.parallelize(model, mesh, {"1.0": {"column": "y", "parts": 3}})
            model[1].register_forward_hook(lambda module, *_: seen.append(module[0].weight.placements))
        optimizer = with_zero(model, mesh, stage, dims=["x", "y"])
        losses = train(optimizer, lambda: model(x).square().mean(), steps=2)
        if mesh:
            assert [type(placement) for placement in seen[0]] == [sw.Replicate, sw.Shard]
            assert all(
                state["exp_avg"].local().numel() <= -(-p.numel() // 3) + 1 for p, state in optimizer.state.items()
            )
        return [*losses, *model.parameters()]

    for batch_dims in (("x", "y"), "x", "y"):
        assert_same(run(mesh, batch_dims), run(None, None))


@on_mesh((2, 2))
@every_stage
def test_parameters_on_a_sub_mesh(mesh, stage):
    reference, part = mlp(), mesh.select(y=1)
    train(adam(reference.parameters()), squares(reference, None))
    model = replicate(mlp(), part)
    optimizer = with_zero(model, mesh, stage)
    train(optimizer, squares(model, part))
    assert all(is_sharded_along_x(state["exp_avg"]) for state in optimizer.state.values())
    assert_same([sw.reshard(p, mesh, [None] * p.ndim) for p in model.parameters()], reference.parameters())


@pytest.mark.slow
@on_mesh((2, 2))
@pytest.mark.parametrize(("stage", "first"), [(1, "pipeline"), (2, "pipeline"), (3, "pipeline"), (3, "zero")])
def test_in_the_stages_of_a_pipeline(mesh, stage, first):
    torch.manual_seed(0)
    reference, batches = SmallModel(), torch.randint(11, (3, 2, 5))
    model = copy.deepcopy(reference)
    optimizer = with_zero(model, mesh, stage) if first == "zero" else None
    pipe = sw.Pipeline(model, mesh, "y", split_at=["blocks.1"])
    optimizer, losses = optimizer or with_zero(model, mesh, stage), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(pipe.step(lambda model, ids: model(ids), [rows(ids, mesh) for ids in batches]))
        optimizer.step()
    want = train(adam(reference.parameters()), lambda: torch.stack([reference(ids) for ids in batches]).mean())
    assert_same(losses, want)


@on_mesh((3,))
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("all_to_all", [True, False])
def test_small_buckets_with_the_collectives_of_either_backend(mesh, stage, all_to_all, monkeypatch):
    monkeypatch.setattr(background, "_prefers_all_to_all", lambda *_: all_to_all)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 200)
    monkeypatch.setattr(buckets, "SCATTERED_BUCKET_BYTES", 200)

    def run(mesh):
        model, x = mlp(width=7).to(torch.complex64), rows(torch.randn(4, 7, dtype=torch.complex64), mesh)
        optimizer = with_zero(model, mesh, stage, functools.partial(optim.SGD, lr=0.01))
        with Traffic() as traffic:
            losses = train(optimizer, lambda: model(x).abs().mean(), steps=2)
        assert not mesh or (set(traffic.kinds) == {"reduce_scatter", "all_gather"} and min(traffic.kinds.values()) > 2)
        return [*losses, *model.parameters()]

    assert_same(run(mesh), run(None))


OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    },
    "fused": functools.partial(optim.AdamW, fused=True, amsgrad=True),
    "nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "LBFGS": functools.partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2], ns_steps=1),
}


@on_mesh((2,))
@every_stage
def test_every_optimizer_with_a_closure_and_a_scheduler(mesh, stage):
    def run(mesh, make):
        model = mlp(layers=1).double()
        optimizer, x = with_zero(model, mesh, stage, make), rows(torch.randn(8, 6).double(), mesh)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def closure():
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
            scheduler.step()
        return [*model.parameters(), *gradients(model)]

    for name, make in OPTIMIZERS.items():
        # Muon orthogonalises in bfloat16.
        tolerance = {"atol": 1e-4} if name == "Muon" else {}
        assert_same(run(mesh, make), run(None, make), msg=lambda text, name=name: f"{name}: {text}", **tolerance)


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize(("stage", "nesterov"), [(2, False), (3, True)])
def test_muon_takes_two_collectives_for_as_many_matrices_as_ranks(mesh, stage, nesterov):
    def run(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in itertools.pairwise([6, 2, 7, 5, 9, 6])))
        if mesh and "y" in mesh.dim_names:
            sw.parallelize(model, mesh, {"*": {"row": "y"}})
        optimizer = with_zero(model, mesh, stage, functools.partial(optim.Muon, lr=0.1, nesterov=nesterov))
        for _ in range(2):
            for parameter in model.parameters():
                parameter.grad = torch.randn(parameter.shape)
            with compare.Traffic() as traffic:
                optimizer.step()
        assert not mesh or traffic.kinds == ["all_to_all"] * 4 + ["all_gather"] * (stage == 2)
        return model.parameters()

    assert_same(run(mesh), run(None))


@pytest.mark.parametrize("stage", [2, 3])
def test_kernels_and_python_calls_do_not_grow_with_the_number_of_ranks(stage):
    class Kernels(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += not op.is_view
            return op(*args, **kwargs or {})

    def cost(ranks):
        with simulation.simulated(ranks, 0), pytest.MonkeyPatch.context() as patch:
            patch.setattr(background, "_prefers_all_to_all", lambda *_: False)
            mesh = sw.init_mesh(dp=ranks)
            with torch.device("meta"):
                model = nn.Sequential(nn.Linear(512, 1000), nn.Linear(1000, 512), nn.LayerNorm(512))
                x = sw.shard_tensor(torch.empty(2 * ranks, 512), mesh, ["dp", None])
            optimizer = with_zero(model, mesh, stage, functools.partial(optim.SGD, lr=0.1), dims="dp")
            train(optimizer, lambda: model(x).sum(), steps=2)
            with Kernels() as kernels:
                train(optimizer, lambda: model(x).sum(), steps=1)
            with cProfile.Profile() as profile:
                train(optimizer, lambda: model(x).sum(), steps=1)
        return kernels.count, pstats.Stats(profile).total_calls

    few, many = cost(8), cost(512)
    assert many[0] < 1.5 * few[0] and many[1] < 1.5 * few[1], (few, many)


@on_mesh((2,))
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_a_scaler_that_skips_a_step(mesh, stage, fused, device):
    def run(mesh):
        model, scaler = mlp(), torch.amp.GradScaler(device.type, init_scale=64)
        optimizer = with_zero(model, mesh, stage, functools.partial(optim.SGD, lr=0.1, fused=fused))
        for step in range(3):
            x = torch.randn(4, 6)
            x[3, 5] = torch.inf if step == 1 else 0  # only one rank's share of one gradient overflows
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(rows(x, mesh)).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
        return model.parameters()

    assert_same(run(mesh), run(None), atol=1e-3)


@on_mesh((2,))
@every_stage
def test_state_is_loaded_into_the_sharded_layout_from_any_other(mesh, stage):
    reference = mlp()
    unsharded, loss_fn = adam(reference.parameters()), squares(reference, None)
    train(unsharded, loss_fn, steps=2)
    model, state = mlp(), copy.deepcopy(unsharded.state_dict())
    state["state"][0]["exp_avg"] = sw.shard_tensor(state["state"][0]["exp_avg"], mesh, [None, "x"])
    mine, optimizer = squares(model, mesh), with_zero(model, mesh, stage)
    model.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(state)
    assert_same(train(optimizer, mine), train(unsharded, loss_fn))
    for got, want in zip(*(each.state_dict()["state"].values() for each in (optimizer, unsharded)), strict=True):
        assert got["exp_avg"].placements == got["exp_avg_sq"].placements == (sw.Shard(0),)
        assert_same(got.values(), want.values())


@on_mesh((2,))
@every_stage
def test_gradient_hooks_and_autograd_grad(mesh, stage):
    def run(mesh):
        model, seen = mlp(), []
        with_zero(model, mesh, stage)
        weight, loss_fn = model[1][0].weight, squares(model, mesh)
        seen += torch.autograd.grad(loss_fn(), weight)
        assert weight.grad is None
        weight.register_hook(lambda gradient: gradient / gradient.norm())
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(full(p.grad).clone()))
        for _ in range(2):
            loss_fn().backward()
        return seen + gradients(model)

    assert_same(run(mesh), run(None))


@on_mesh((2,))
def test_other_hooks_and_a_failed_step_leave_the_models_own_parameters(mesh):
    class Failing(optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            if fails:
                raise ArithmeticError

    def run(mesh):
        nonlocal fails
        model, seen, fails = mlp(), [], False
        optimizer = optim.SGD(model[0].parameters(), 0.1)
        optimizer.register_step_post_hook(lambda o, *_: seen.append(o.param_groups[0]["params"][0].detach().clone()))
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
        failing = Failing(model[1].parameters(), 0.1)
        for each in (optimizer, failing) if mesh else ():
            sw.shard_optimizer(each, mesh, "x", stage=2)
        optimizer.add_param_group({"params": model[2].parameters()})
        train(optimizer, squares(model, mesh))
        scheduler.step()
        failing.step()
        fails = True
        with pytest.raises(ArithmeticError):
            failing.step()
        assert failing.param_groups[0]["params"][0] is model[1][0].weight
        assert all(type(tensor) is torch.Tensor for tensor in seen)
        return [*seen, *model.parameters()]

    fails = False
    assert_same(run(mesh), run(None))


@on_cpu((2,))  # the stand-in has no sparse tensors
def test_a_sparse_gradient_is_stepped_in_full(mesh):
    def run(mesh):
        torch.manual_seed(0)
        table = nn.Embedding(6, 4, sparse=True)
        train(with_zero(table, mesh, 2, optim.SparseAdam), lambda: table(torch.tensor([0, 5])).square().sum())
        return table.parameters()

    assert_same(run(mesh), run(None))


@on_mesh((2,))
def test_bad_arguments(mesh):
    model = mlp()
    optimizer, elsewhere = adam(model.parameters()), sw.ProcessMesh(list(mesh.ranks), ["other"])
    calls = {
        "not a Sequential": lambda: sw.shard_optimizer(model, mesh, "x"),
        "for stage 3 use fully_shard": lambda: sw.shard_optimizer(optimizer, mesh, "x", stage=3),
        "no dim 'dp'": lambda: sw.shard_optimizer(optimizer, mesh, "dp"),
        "is a plain tensor": lambda: sw.shard_optimizer(optimizer, sw.ProcessMesh([0], ["x"]), "x"),
        "sharded already": lambda: sw.shard_optimizer(with_zero(model, mesh, 1), mesh, "x"),
        "use shard_optimizer": lambda: sw.fully_shard(optimizer, mesh, "x"),
        "a mesh dim twice": lambda: sw.fully_shard(model, mesh, ["x", "x"]),
        "or a list of them": lambda: sw.shard_optimizer(optimizer, mesh, 0),
        "no dim 'tp'": lambda: sw.fully_shard(model, mesh, "tp"),
        "floating point dtype": lambda: sw.fully_shard(model, mesh, "x", compute_dtype=torch.int8),
        "no module of this model": lambda: sw.fully_shard(model, mesh, "x", layers=mlp()),
        "0.0.weight lies on": lambda: sw.fully_shard(replicate(mlp(), elsewhere), mesh, "x"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert all(type(p) is nn.Parameter for p in model.parameters())
