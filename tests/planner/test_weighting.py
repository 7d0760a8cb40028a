"""Which losses can be split into micro-batches, and with which weights. One process, against the whole batch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import architectures
import workloads
from shardwise._planner.batch import map_rows, rows_of
from shardwise._planner.counts import Coupled
from shardwise._planner.twin import Twin
from shardwise._planner.weighting import find_weighting

CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 0.5, 2.0])


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), *middle, nn.Tanh(), nn.Linear(6, 4))


def sample(ignored=()):
    torch.manual_seed(len(ignored))
    labels = torch.randint(3, (7, 3))
    labels.view(-1)[list(ignored)] = 3
    return {"x": torch.randn(7, 3, 5), "y": labels}


def entropy(model, batch, **options):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].view(batch["y"].numel()), **options)


def masked(model, batch, least=None):
    mask = (batch["y"] != 3).float()
    return (model(batch["x"])[..., 0].square() * mask).sum() / (mask.sum().clamp(min=least) if least else mask.sum())


def relabelled(model, batch):
    labels = batch["y"].clone()
    labels[labels == 3] = -100
    return F.cross_entropy(model(batch["x"]).transpose(1, 2)[..., 1:], labels[:, :-1])


def assert_adds_up(model, loss_fn, planned, batch, count=3):
    rows = rows_of(batch)
    weighting = find_weighting(Twin(model).fresh(), loss_fn, planned, [rows, rows // count, 1])
    parts = [map_rows(lambda tensor: tensor.tensor_split(count)[index], batch) for index in range(count)]  # noqa: B023
    split = sum(weight * loss_fn(model, part) for part, weight in zip(parts, weighting.weights(parts)) if weight)
    whole, parameters = loss_fn(model, batch), [p for p in model.parameters() if p.requires_grad]
    found, expected = (
        [loss, *torch.autograd.grad(loss, parameters, materialize_grads=True)] for loss in (split, whole)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


SEPARABLE = {
    "mean": lambda m, b: m(b["x"]).square().mean(),
    "sum": lambda m, b: -m(b["x"]).sum(),
    "sum by rows": lambda m, b: m(b["x"]).sum() / len(b["x"]),
    "mse": lambda m, b: 2 * F.mse_loss(m(b["x"]), b["x"][..., 1:]) + m(b["x"]).abs().mean(),
    "penalty": lambda m, b: entropy(m, b, ignore_index=3) + sum(p.square().sum() for p in m.parameters()),
    "class weights": lambda m, b: entropy(m, b, weight=CLASS_WEIGHTS, ignore_index=3),
    "relabelled": relabelled,
    "masked": masked,
    "clamped count": lambda m, b: masked(m, b, least=4),
}


@pytest.mark.parametrize("name", SEPARABLE)
def test_weights_found_on_a_batch_without_padding_hold_for_one_with_it(name):
    assert_adds_up(network(), SEPARABLE[name], sample(), sample(ignored=[0, 4, 5, *range(15, 21)]))


def contrastive(model, batch):
    rows = model(batch["x"]).mean(1)
    return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


def branching(model, batch):
    return model(batch["x"]).mean() * (2 if (batch["y"] == 3).any() else 1)


COUPLED = {
    "contrastive": contrastive,
    "root of a mean": lambda m, b: m(b["x"]).square().mean().sqrt(),
    "variance": lambda m, b: m(b["x"]).var(),
    "softmax over rows": lambda m, b: m(b["x"]).softmax(0)[..., 0].square().mean(),
    "centred outputs": lambda m, b: (m(b["x"]) - m(b["x"]).mean()).square().mean(),
    "centred inputs": lambda m, b: m(b["x"] - b["x"].mean(0)).mean(),
    "mixup": lambda m, b: m(b["x"] + b["x"].roll(1, 0)).mean(),
    "by position": lambda m, b: (m(b["x"]) * torch.arange(len(b["x"]))[:, None, None]).mean(),
    "divided inside": lambda m, b: (m(b["x"]) / len(b["x"])).sum(),
    "count as a number": lambda m, b: m(b["x"]).sum() / (b["y"] != 3).sum().item(),
    "largest count": lambda m, b: m(b["x"]).sum() / b["y"].max(),
    "two denominators": lambda m, b: entropy(m, b, ignore_index=3) + m(b["x"]).mean(),
    "penalty on a sum": lambda m, b: m(b["x"]).sum() + m[0].weight.sum(),
    "by its own size": lambda m, b: (loss := m(b["x"]).mean()) / loss.detach(),
    "by its own value": lambda m, b: (loss := m(b["x"]).mean()) / loss.item(),
    "branch": branching,
    "other ops for many rows": lambda m, b: (m(b["x"]).relu() if len(b["x"]) > 5 else m(b["x"])).mean(),
    "other inputs for many rows": lambda m, b: m(b["x"] * (1 + len(b["x"]) // 6)).mean(),
    "other divisor for many rows": lambda m, b: m(b["x"]).sum() / min(len(b["x"]), 5),
    "noise": lambda m, b: m(b["x"] + torch.randn_like(b["x"])).mean(),
    "python's noise": lambda m, b: m(b["x"]).mean() * (random.random() > -1),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_rows_is_refused(name):
    with pytest.raises(Coupled):
        find_weighting(Twin(network()).fresh(), COUPLED[name], sample(), [7])


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(nn.Dropout(0.1), "random numbers"), (nn.BatchNorm1d(3), "batch norm")],
    ids=["dropout", "norm"],
)
def test_dropout_and_batch_norm_are_refused_in_training_only(layer, reason):
    with pytest.raises(Coupled, match=reason):
        find_weighting(Twin(network(layer).train()).fresh(), SEPARABLE["mean"], sample())
    assert_adds_up(network(layer).eval(), SEPARABLE["mean"], sample(), sample())


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_deep_llama_counts_its_shifted_labels(has_mask):
    model, loss_fn, batch = workloads.llama(layers=6)
    batch |= {"attention_mask": (batch["labels"] >= 0).long()} if has_mask else {}
    assert Twin(model).is_short
    assert_adds_up(model, loss_fn, batch | {"labels": batch["input_ids"]}, batch, count=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_other_architectures_add_up_or_are_refused(name):
    model, batch = architectures.build(name)
    try:
        assert_adds_up(model.eval(), workloads.own_loss, batch, batch, count=2)
    except Coupled as reason:
        assert name in ("mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3", "clip"), reason
