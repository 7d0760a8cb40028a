"""torchmetrics and torch's own tools that count ranks take each row once, however the ranks come by it, or raise."""

import pytest
import torch
import torchmetrics
from torch import nn

import shardwise as sw
from compare import Traffic, assert_same, putter
from ranks import on_mesh

FEEDS = {"sharded": lambda x: x, "full": lambda x: x.full(), "own rows": lambda x: x.local()}


def collection(**options):
    options = {"task": "multiclass", "num_classes": 5, **options}
    kinds = (torchmetrics.AUROC, torchmetrics.ConfusionMatrix, torchmetrics.Accuracy, torchmetrics.StatScores)
    return torchmetrics.MetricCollection([kind(**options) for kind in kinds])


@on_mesh((2,), (2, 2))
def test_metrics_give_one_devices_values(mesh):
    """On 2x2 ranks each one's own rows are also those of a replica."""
    put, ours, theirs = putter(mesh), collection(), collection(sync_on_compute=False)
    for feed in FEEDS.values():
        for epoch in range(2):
            for rows in (21, 8):
                scores, labels = torch.randn(rows, 5), torch.randint(5, (rows,))
                (theirs if epoch else theirs.update)(scores, labels)
                (ours if epoch else ours.update)(feed(put(scores, "x")), feed(put(labels, "x")))
            assert_same(ours.compute(), theirs.compute())
            assert ours.compute()["MulticlassConfusionMatrix"].sum() == 29
            ours.reset()
            theirs.reset()


@on_mesh((2,))
def test_own_rows_are_added_up_even_where_their_states_are_equal(mesh):
    metrics = collection()
    for _ in range(2):  # the second time, only the first metric of a group is fed
        metrics.reset()
        metrics.update(torch.eye(5) * (2 + sw.rank()), torch.arange(5))
        assert metrics.compute()["MulticlassStatScores"][0] == 10
    count = torchmetrics.SumMetric(process_group=mesh.group("x"))
    count.update(4)
    assert count.compute() == 8


@on_mesh((2,))
def test_replicas_may_differ_in_their_last_bits(mesh):
    values, total = torch.rand(100), torchmetrics.SumMetric()
    total.update(values.nextafter(values + sw.rank()))
    total.sync()
    total.unsync()
    assert_same(total.compute(), values.sum())


@on_mesh((2,))
def test_a_metric_of_disttensors_can_be_read_on_one_rank_and_does_not_mix_with_own_rows(mesh):
    total, values = torchmetrics.SumMetric(), putter(mesh)(torch.arange(6.0), "x")
    total.update(values)
    with Traffic() as traffic:
        assert total.compute() == 15
    assert not traffic.kinds
    total.update(values.full())
    assert total.compute() == 30
    total.update(values.local())
    with pytest.raises(ValueError, match="fed DistTensors, and also plain values that differ.*from_local"):
        total.compute()


@on_mesh((2,))
@pytest.mark.parametrize("feed", ["sharded", "full"])
def test_sync_batch_norm_has_the_statistics_of_the_global_batch(mesh, feed):
    rows, ours, theirs = torch.randn(5, 3, 2), nn.SyncBatchNorm(3), nn.BatchNorm1d(3)
    got, want = ours(FEEDS[feed](putter(mesh)(rows, "x"))), theirs(rows)
    for result in (got, want):
        (result * rows).sum().backward()
    assert_same((got, ours.weight.grad, ours.running_var), (want, theirs.weight.grad, theirs.running_var))


@on_mesh((2, 2))
def test_sync_batch_norm_refuses_own_rows_that_have_replicas(mesh):
    with pytest.raises(ValueError, match="count some twice"):
        nn.SyncBatchNorm(3)(putter(mesh)(torch.randn(4, 3), "x").local())


@pytest.mark.on_host
@on_mesh((2,))
def test_the_rows_of_a_distributed_sampler_raise_where_they_should_be_replicas(mesh):
    rows, model = torch.randn(8, 4, device="cpu"), sw.parallelize(nn.Linear(4, 4), mesh, {"weight": [None, "x"]})
    batch = rows[list(torch.utils.data.DistributedSampler(rows))].to(sw.device())
    with pytest.raises(RuntimeError, match="differ"):
        model(batch).sum().item()
