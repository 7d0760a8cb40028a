"""Experts, rings and halos under torch.compile."""

import importlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardwise as sw
from architectures import experts_send_more
from compare import Traffic, same_as_one_device
from compiling import compiled, eager_nodes
from ranks import on_mesh

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def with_gradients(function, x, parameters=(), **options):
    """Compiled only for a DistTensor. Also returns the nodes that ran eagerly, and the kinds of collectives."""
    function = compiled(function, **options) if isinstance(x, sw.DistTensor) else function
    with eager_nodes() as lines, Traffic() as traffic:
        out = function(x)
        gradients = torch.autograd.grad(out.sin().sum(), [x, *parameters])
    return (out, gradients), lines, traffic.kinds


@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("backend", BACKENDS)
def test_rings_and_halos_are_part_of_the_graph(mesh, backend):
    def program(put):
        conv, window = nn.Conv2d(1, 1, 3, (2, 1), 1, padding_mode="reflect"), torch.ones(7, 7).tril().triu(-2).bool()

        def function(x):
            x = conv(torch.cat([x[:, :, :2], x.roll(1, 2)], 2))
            x = F.interpolate(F.max_pool2d(x, 3, 1, 1), (7, 8), mode="bilinear")
            x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
            return F.scaled_dot_product_attention(x, x, x, window)

        x = put(torch.randn(1, 1, 11, 8), None, None, "x", requires_grad=True)
        found, eager, kinds = with_gradients(function, x, conv.parameters(), fullgraph=True, backend=backend)
        assert not eager and "all_gather" not in kinds
        return found

    assert same_as_one_device(mesh, program, **CLOSE)[0].placements == (sw.Shard(2),)


@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_travel_to_their_experts_between_compiled_parts(mesh, backend):
    def program(put):
        sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
        config = transformers.MixtralConfig(**sizes, head_dim=2, initializer_range=0.2)
        block = transformers.AutoModel.from_config(config, experts_implementation="grouped_mm").layers[0].mlp
        x = put(torch.randn(3, 5, 32), "x", requires_grad=True)
        if isinstance(x, sw.DistTensor):
            sw.parallelize(block, mesh, {"experts.*_proj": ["x", None, None]})
        found, _, kinds = with_gradients(block, x, block.parameters(), backend=backend)
        expected = (7, 2) if experts_send_more() else (4, 1)
        assert (kinds.count("all_to_all"), kinds.count("all_gather")) == (expected if kinds else (0, 0))
        return found

    same_as_one_device(mesh, program, **CLOSE)


def expert_layer(x, keys, weight, bias, ends=None):
    sorted_keys, order = keys.flatten().sort()
    ends = sorted_keys.float().histc(3, 0, 2).cumsum(0, dtype=torch.int32) if ends is None else ends
    rows = torch.ops.transformers.grouped_mm_fallback(x[order // 2], weight, ends) + bias[sorted_keys]
    return torch.empty_like(rows).index_copy_(0, order, rows.tanh())


@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ends", [None, pytest.param([3, 3, 10], marks=pytest.mark.slow)], ids=["counted", "arbitrary"])
def test_replicated_experts_are_part_of_the_graph(mesh, backend, ends):
    importlib.import_module("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("in this transformers the op's backward branches on values, which no compiler can trace")

    def program(put):
        x, keys = put(torch.randn(5, 4), "x", requires_grad=True), put(torch.randint(3, (5, 2)), "x")
        weights = torch.randn(3, 4, 4, requires_grad=True), torch.randn(3, 4, requires_grad=True)
        given = ends and torch.tensor(ends, dtype=torch.int32)
        layer = lambda x: expert_layer(x, keys, *weights, given)  # noqa: E731
        found, eager, kinds = with_gradients(layer, x, weights, fullgraph=True, backend=backend)
        assert not eager and kinds.count("all_gather") <= 1 and "all_to_all" not in kinds
        return found

    same_as_one_device(mesh, program, **CLOSE)


@pytest.mark.slow
@on_mesh((2,), seconds=400)
def test_other_uses_of_sorted_rows(mesh):
    def program(put):
        x, keys = put(torch.randn(7, 4), "x", requires_grad=True), put(torch.randint(3, (7,)), "x")

        def function(x):
            rows = x[keys.argsort(stable=True)]
            return rows.sin().cumsum(0) + rows.flip(0), x[keys.sort(stable=True).indices].cos()

        return with_gradients(lambda x: torch.cat(function(x)), x)[0], with_gradients(lambda x: function(x)[1], x)[0]

    same_as_one_device(mesh, program, **CLOSE)
