"""`verify` finds each kind of fault, on every rank, and nothing where there is none."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from compare import putter, same_as_one_device
from ranks import on_mesh
from shardwise._tools.verify.watcher import Verifier


def next_line():
    return f"test_verify.py:{inspect.currentframe().f_back.f_lineno + 1}"


@on_mesh((2,), (2, 2))
def test_results_gradients_and_draws_stay_those_of_one_device(mesh):
    def program(put):
        x, w = put(torch.randn(5, 6), "x", "y", requires_grad=True), put(torch.randn(6, 4), "y", requires_grad=True)
        hidden = F.dropout(x @ w + torch.randn(4), 0.3).add_(1)
        hidden[3].mul_(2)
        loss = F.cross_entropy(hidden, torch.tensor([0, 1, 2, 3, 0])) + torch.rand_like(x).t().sum(1).max()
        loss.backward()
        return loss, x.grad, w.grad, torch.rand(3)

    with Verifier() as verifier:
        same_as_one_device(mesh, program)
    assert verifier.checked >= 12


@on_mesh((2,), (2, 2))
def test_a_wrong_rule(mesh):
    normalise = sw.register_rule(lambda x: x / x.sum(-1, keepdim=True), "n d -> n d")
    x = putter(mesh)(torch.rand(4, 6), None, "x")
    with pytest.raises(RuntimeError, match="differs from one device.*check_rule") as caught, sw.verify():
        line = next_line()
        normalise(x)
    assert line in str(caught.value)
