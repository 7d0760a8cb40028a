"""In a compiled backward pass, collectives run beside the products that do not need them."""

import importlib
import re

import pytest
import torch
from torch import nn

import shardwise as sw
from compiling import compiled
from ranks import on_mesh
from shardwise._compile import overlap
from training import Traffic, assert_same, gradients

LETTERS = {
    "shardwise::start": "<",
    "aten::mm": "m",
    "aten::addmm": "m",
    "shardwise::wait": ">",
    "shardwise::collective": "C",
}
PLAN = {"*.gate": {"column": "x"}, "*.up": {"column": "x"}, "*.down": {"row": "x"}}
SEQUENCE = PLAN | {name: {"inputs": ["x", None], "outputs": ["x", None]} for name in "01"}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


def order_of_backward(mesh, plan, backend):
    """A letter for each product and collective. The gradients must be one device's, for the eager collectives."""
    found = []
    for kind in ("one device", "eager", "compiled"):
        torch.manual_seed(0)
        model, x = nn.Sequential(Gated(), Gated()), torch.randn(5, 8, requires_grad=True)
        if kind != "one device":
            sw.parallelize(model, mesh, plan)
        run = compiled(model, backend=backend, fullgraph=True) if kind == "compiled" else model
        with Traffic() as traffic:
            run(x * 2).square().sum().backward()
        found.append(([x.grad.clone(), *(each.clone() for each in gradients(model))], traffic.kinds))
    assert_same(found[2][0], found[0][0], rtol=1e-4, atol=1e-4)
    assert found[2][1] == found[1][1]
    loss = run(x * 2).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    return "".join(LETTERS.get(event.name, "") for event in sorted(profile.events(), key=lambda e: e.time_range.start))


@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_gradients_of_weights_are_computed_while_that_of_the_input_is_summed(mesh, monkeypatch, backend):
    monkeypatch.setattr(overlap, "LEAST_BYTES", 1)
    assert order_of_backward(mesh, PLAN, backend).startswith("mmm<mmm>")


@pytest.mark.slow
@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_so_they_are_under_sequence_parallelism(mesh, monkeypatch, backend):
    monkeypatch.setattr(overlap, "LEAST_BYTES", 1)
    overlapped = re.findall("<(m*)>", order_of_backward(mesh, SEQUENCE, backend))
    assert len(overlapped) == 2
    assert min(map(len, overlapped)) >= (2 if backend == "inductor" else 3)  # it runs one early, to save memory


@pytest.mark.slow
@on_mesh((2,), seconds=400)
def test_inductor_finds_both_passes_in_its_cache_on_disk(mesh, monkeypatch):
    if not hasattr(importlib.import_module("torch._inductor.codecache"), "CacheabilityValidator"):
        pytest.skip("this version of torch keeps no graph with collectives")
    monkeypatch.setattr(overlap, "LEAST_BYTES", 1)
    first = order_of_backward(mesh, PLAN, "inductor")
    torch._dynamo.utils.counters.clear()
    assert order_of_backward(mesh, PLAN, "inductor") == first
    counts = torch._dynamo.utils.counters["inductor"]
    assert counts["fxgraph_cache_hit"] >= 2 and not counts["fxgraph_cache_bypass"]


@pytest.mark.slow
@on_mesh((2,), seconds=400)
def test_a_small_collective_stays_one_op(mesh):
    assert order_of_backward(mesh, PLAN, "aot_eager").startswith("mmmmmmC")
