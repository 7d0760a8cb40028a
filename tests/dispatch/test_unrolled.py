"""The code that is made for a form of call does what the general path does, which another rank may be taking."""

import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from ranks import on_mesh
from shardwise._comm import lineage
from shardwise._dispatch import dispatch

CALLS = {
    "two tensors": lambda x, view, plain: x * view,
    "a float": lambda x, view, plain: view + 0.5,
    "an integer that is a value": lambda x, view, plain: x.pow(3),
    "a plain tensor first": lambda x, view, plain: plain * x,
    "a parameter": lambda x, view, plain: F.linear(x, torch.nn.Parameter(plain[0]), None),
    "a view of a view": lambda x, view, plain: view.transpose(1, 2),
    "slices": lambda x, view, plain: x[..., None, 1:],
    "a list and a keyword": lambda x, view, plain: torch.cat([x, plain, view], dim=-1),
    "keywords with tensors": lambda x, view, plain: torch.clamp(x, min=view, max=plain),
    "several results": lambda x, view, plain: x.chunk(2, 1)[1],
    "a dtype": lambda x, view, plain: x.sum(1, dtype=torch.float64),
    "a write": lambda x, view, plain: x.add_(plain, alpha=0.5),
    "a write to a view": lambda x, view, plain: view.mul_(x),
    "a switch that is off": lambda x, view, plain: F.silu(x, inplace=False),
    "attention": lambda x, view, plain: F.scaled_dot_product_attention(x, view, view, is_causal=True, scale=0.3),
}


def story(tensor):
    def facts(node):
        return node and [node[1] and (*node[1][:3], node[1][4]), *map(facts, node[2:])]

    own = tensor._lineage
    return [(each.digest, each.grid, facts(each.trail)) for each in (own, own.base) if each is not None]


@on_mesh((2,))
@pytest.mark.parametrize("name", CALLS)
def test_values_and_lineages_are_those_of_the_general_path(mesh, monkeypatch, name):
    source, plain = sw.randn((4, 6, 6), mesh, ["x", None, None]), torch.randn(4, 6, 6)
    dispatch._ops.clear()  # and with them their plans, and the forms that earlier tests have used up
    found = []
    for is_unrolled in (False, False, True):
        x, base = source * 1.5, source + 2.5
        view = base.transpose(0, 0)
        base.add_(0.25)
        with monkeypatch.context() as patches:
            if is_unrolled:
                patches.setattr(dispatch, "scan", None)
            result = CALLS[name](x, view, plain)
        found.append((result.local().tolist(), result.dist_attr, story(result), story(x), story(base)))
    assert found[0] == found[2] and lineage.running.lineage is None


@on_mesh((2,))
def test_calls_of_one_form_that_differ_in_what_they_write_or_draw(mesh):
    for _ in range(3):
        x = sw.ones((4, 2, 6), mesh, ["x", None, None])
        for inplace in (False, True):
            before = x._lineage.digest
            F.silu(x, inplace=inplace)
            assert (x._lineage.digest != before) == inplace
        for rate in (0.0, 0.5):
            nodes, _ = lineage.unseen(
                [F.scaled_dot_product_attention(x, x, x, dropout_p=rate)._lineage.trail], 1 << 999
            )
            assert any(node[1] and node[1][1] == lineage.GENERATOR for node in nodes) == bool(rate)
