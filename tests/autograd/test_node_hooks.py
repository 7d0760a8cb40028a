"""Hooks on a DistTensor's `grad_fn` see one device's gradients, or raise."""

import pytest
import torch
from torch import nn

from compare import putter, same_as_one_device
from ranks import on_mesh

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
RESULTS = {
    "sharded": lambda x, w: x.sin(),
    "partial": lambda x, w: x @ w,
    "view": lambda x, w: x.t(),
    "resharded view": lambda x, w: x.sin()[1],
    "second output": lambda x, w: x.chunk(2, 1)[1],
}


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("kind", RESULTS)
def test_the_gradient_of_the_result_is_global_and_can_be_replaced(mesh, kind):
    def program(put):
        x, w, seen = put(torch.randn(4, 6), "y", "x", requires_grad=True), put(torch.randn(6, 3), "x"), []
        y = RESULTS[kind](x, w)
        y.grad_fn.register_prehook(lambda outputs: tuple(g if g is None else g / g.norm() for g in outputs))
        y.grad_fn.register_hook(lambda inputs, outputs: seen.append(outputs[-1] * 1))
        y.square().sum().backward()
        return seen, x.grad

    same_as_one_device(mesh, program)


@on_mesh((2,))
def test_a_modules_old_style_hook_and_a_plain_tensors_node(mesh):
    def program(put):
        x, act, seen = torch.randn(4, 6, requires_grad=True), nn.Tanh(), []
        plain = x.cos()
        plain.grad_fn.register_hook(lambda inputs, outputs: seen.append(inputs[0].sum()))
        act.register_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].mean(0)))
        act(plain * put(torch.randn(4, 6), "x")).square().sum().backward()
        return seen

    same_as_one_device(mesh, program)


@on_mesh((2,))
@pytest.mark.parametrize(
    ("register", "hook"),
    [
        ("register_hook", lambda inputs, outputs: inputs[0].norm()),
        ("register_hook", lambda inputs, outputs: outputs[:1]),
        ("register_prehook", lambda outputs: [gradient.norm() for gradient in outputs]),
    ],
    ids=["reads an input's", "replaces an input's", "reads another output's"],
)
def test_gradients_without_a_known_layout_raise(mesh, register, hook):
    first, second = putter(mesh)(torch.randn(4, 6), "x", requires_grad=True).chunk(2, 1)
    getattr(first.grad_fn, register)(hook)
    with pytest.raises(RuntimeError, match="this rank has only parts; use register_hook on those tensors"):
        (first * second).sum().backward()
