"""Optimizers, gradient clipping and loss scaling on any mix of layouts."""

import inspect
import math

import pytest
import torch

import shardwise as sw
from compare import Traffic, assert_same, putter, same_as_one_device
from ranks import on_mesh

SPECS = [("x",), (None, "x"), ("x", "y"), ("y",), (), None]
# LBFGS joins all parameters into one vector, Muon multiplies each by its transpose, and SparseAdam has no blocks.
NAMES = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]
FORMS = [
    (name, form)
    for name in NAMES
    for form in ("", "foreach", "fused")
    if not form or form in inspect.signature(getattr(torch.optim, name)).parameters
]


def parameters_of(put, specs=SPECS):
    values = [torch.randn(5, 2) for _ in specs]
    return [torch.nn.Parameter(v if spec is None else put(v, *spec)) for v, spec in zip(values, specs)]


def give_gradients(parameters):
    for parameter in parameters:
        parameter.grad = None
        parameter.backward(torch.randn(parameter.shape))


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize(("name", "form"), FORMS)
def test_steps_need_no_gather(mesh, name, form):
    def program(put):
        parameters = parameters_of(put)
        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **({form: True} if form else {}))
        for _ in range(2):
            give_gradients(parameters)
            with Traffic() as traffic:
                optimizer.step()
            assert set(traffic.kinds) <= ({"all_reduce"} if name == "Adafactor" else set())
        return parameters

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_optimizers_that_are_not_elementwise(mesh):
    def program(put):
        parameters = parameters_of(put)
        optimizer = torch.optim.LBFGS(parameters, max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = sum(parameter.cosh().sum() for parameter in parameters)
            loss.backward()
            return loss

        optimizer.step(closure)
        torch.optim.Muon(parameters).step()
        return parameters

    same_as_one_device(mesh, program, rtol=1e-3, atol=1e-3)


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("order", [2, 1, 3, 0, math.inf, -math.inf])
def test_clipping_takes_one_all_reduce(mesh, order):
    def program(put):
        parameters = parameters_of(put)
        give_gradients(parameters)
        with Traffic() as traffic:
            norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5, order)
            torch.nn.utils.clip_grad_value_(parameters, 0.1)
        assert traffic.kinds == (["all_reduce"] if isinstance(parameters[0], sw.DistTensor) else [])
        clipped = [parameter.grad.clone() for parameter in parameters]
        parameters[0].grad[-1, -1] = math.nan
        return norm, clipped, torch.nn.utils.get_total_norm([p.grad for p in parameters], order)

    same_as_one_device(mesh, program)


@on_mesh((2, 2))
def test_norms_of_tensors_on_several_meshes(mesh):
    values = [torch.randn(5, 2), torch.randn(3, 2), torch.randn(3, 2).bfloat16()]
    meshes = [sw.ProcessMesh([0, 1], dim_names=["x"]), sw.ProcessMesh([2, 3], dim_names=["x"]), mesh]
    placed = [putter(on)(value, "x") for on, value in zip(meshes, values)]
    assert_same(torch.nn.utils.get_total_norm(placed), torch.nn.utils.get_total_norm(values))


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_the_step_in_which_one_overflows(mesh, device, fused):
    def program(put):
        parameters, scaler, scales = parameters_of(put), torch.amp.GradScaler(device.type, growth_interval=1), []
        optimizer = torch.optim.AdamW(parameters, fused=fused)
        for corner in (1, math.inf, 1):
            slope = torch.randn(5, 2)
            slope[-1, -1] = corner
            optimizer.zero_grad()
            scaler.scale((parameters[2] * slope).sum() + sum(p.square().sum() for p in parameters)).backward()
            with Traffic() as traffic:
                scaler.step(optimizer)
                scaler.update()
            assert traffic.kinds in ([], ["all_reduce"])
            scales.append(scaler.get_scale())
        return parameters, scales

    same_as_one_device(mesh, program)


@on_mesh((2,))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}, {"weight_decay": 0.1}])
def test_adam_gives_one_devices_bits_for_small_and_large_shards(mesh, dtype, options):
    plain = [torch.randn(rows, 128, dtype=dtype, requires_grad=True) for rows in (2, 512, 4)]
    sharded = [sw.shard_tensor(weight.detach().clone(), mesh, ["x", None], requires_grad=True) for weight in plain]
    optimizers = [torch.optim.Adam(weights, 0.1, **options) for weights in (plain, sharded)]
    for _ in range(3):
        for weight, other in zip(plain, sharded):
            weight.grad = torch.randn_like(weight)
            other.grad = sw.shard_tensor(weight.grad.clone(), mesh, ["x", None])
        for optimizer in optimizers:
            optimizer.step()
    assert all(torch.equal(weight, other.full()) for weight, other in zip(plain, sharded))
