"""After `x.data = value` and its kin, a write to either reaches the other, also where their layouts differ."""

import pytest
import torch
from torch import nn

import shardwise as sw
from compare import Traffic, putter, same_as_one_device
from pipelined import blocks, inputs, squares
from ranks import on_mesh

pytestmark = pytest.mark.filterwarnings("ignore:after `.*` the two share memory")

VALUES = {
    "plain": lambda put: torch.randn(3, 4),
    "plain view": lambda put: torch.randn(5, 4, 3)[2].t(),
    "other layout": lambda put: put(torch.randn(3, 4), None, "x"),
    "resharded view": lambda put: put(torch.randn(5, 3, 4), "x", None, "y")[1],
}


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("name", ["data", "grad"])
def test_writes_go_both_ways(mesh, name, kind):
    def program(put):
        x, value, seen = put(torch.zeros(3, 4), "x"), VALUES[kind](put), []
        setattr(x, name, value)
        for write in (
            lambda: getattr(x, name).mul_(2),
            lambda: value.add_(1),
            lambda: getattr(x, name)[1].fill_(7),
            lambda: value.data.neg_(),
            lambda: torch._foreach_add_([getattr(x, name)], 3),
        ):
            write()
            seen += [value.clone(), getattr(x, name).clone()]
        return seen

    same_as_one_device(mesh, program)


@on_mesh((2,))
@pytest.mark.parametrize("name", ["data", "grad"])
def test_a_plain_tensor_that_is_given_a_sharded_one(mesh, name):
    def program(put):
        plain, x = torch.zeros(3, 4), put(torch.randn(3, 4), "x")
        setattr(plain, name, x)
        x.mul_(2)
        first = getattr(plain, name).clone()
        getattr(plain, name).add_(1)
        return first, x.clone()

    same_as_one_device(mesh, program)


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("is_plain", [True, False])
def test_flat_buffers_of_weights_and_gradients(mesh, is_plain):
    def program(put):
        weights = [put(torch.randn(4, 4), *specs, requires_grad=True) for specs in (["x"], [None, "x"], [])]
        flat, gradients = (torch.randn(48) if is_plain else put(torch.randn(48), "x") for _ in range(2))
        nn.utils.vector_to_parameters(flat, weights)
        for weight, part in zip(weights, gradients.view(3, 4, 4), strict=True):
            weight.grad = part
        optimizer, seen = torch.optim.Adam(weights, 0.1, foreach=True), []
        for _ in range(2):
            gradients.zero_()
            for context in (sw.no_sync, torch.enable_grad):
                with context():
                    (put(torch.randn(4, 4), "y") @ weights[0] @ weights[1] @ weights[2]).sin().sum().backward()
            optimizer.step()
            seen += [flat.clone(), gradients.clone()]
        return seen

    same_as_one_device(mesh, program, rtol=1e-3, atol=1e-4)


@on_mesh((2,))
def test_a_value_that_lives_on_warns_and_one_that_is_freed_costs_one_vote(mesh):
    x, value = putter(mesh)(torch.zeros(4), "x"), torch.ones(4)
    x.data = value
    value = value if sw.rank() else None
    with pytest.warns(UserWarning, match="assign a clone"):
        x.add_(1)
    assert value is None or value.tolist() == [2] * 4
    del value
    with Traffic() as traffic:
        x.add_(1)
        x.add_(1)
    assert traffic.kinds == ["all_reduce"] and x.tolist() == [4] * 4


@on_mesh((2,))
@pytest.mark.parametrize("alias", [lambda t: t, lambda t: t.data, torch.Tensor.numpy], ids=["itself", "data", "numpy"])
def test_a_value_that_is_written_and_freed_raises(mesh, device, alias):
    if alias is torch.Tensor.numpy and device.type != "cpu":
        pytest.skip("NumPy shares only the host's memory")
    x, value = putter(mesh)(torch.zeros(4), "x"), torch.ones(4)
    x.data = value
    alias(value)[:] = 2
    del value
    with pytest.raises(RuntimeError, match="written and then freed"):
        x.sum()


@on_mesh((2,))
def test_a_stage_writes_to_all_ranks_between_steps_and_raises_in_one(mesh):
    pipe = sw.Pipeline(model := blocks(2), mesh, "x")
    bias, value = model[1][0].bias, torch.ones(6)
    bias.data = value
    pipe.step(squares, inputs(2))
    torch.optim.SGD([bias], 1).step()
    assert value.tolist() == bias.tolist() == pytest.approx((1 - bias.grad).tolist())
    bias.grad = gradient = torch.zeros(6)
    with pytest.raises(RuntimeError, match="inside a pipeline"):
        pipe.step(squares, inputs(2))
    assert not gradient.any()
