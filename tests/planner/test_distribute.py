"""`distribute` and its job, against one device."""

import codecs
import copy
import json
import pathlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from compare import assert_same
from ranks import on_mesh
from shardwise._planner import strategy as strategies
from workloads import adam, assert_trains_as_one_device, llama, on_one_device, train

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "strategy_v1.json"
DP = {"mesh": {"dp": 2}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normed():
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.2)) for _ in range(2))
    return nn.Sequential(*layers), lambda m, b: F.mse_loss(m(b[0]), b[1]), (torch.randn(7, 6), torch.randn(7, 6))


def small():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)))
    batch = {"x": torch.randn(7, 6), "y": torch.tensor([0, -100, 1, 2, 3, -100, -100])}
    return model, lambda m, b: F.cross_entropy(m(b["x"]), b["y"]), batch


@on_mesh((2, 2))
def test_a_file_of_format_1_trains_as_one_device(mesh):
    job = assert_trains_as_one_device(llama, FIXTURE)
    assert job.mesh.dim_names == ("pp", "dp", "ep", "cp", "tp") and job.mesh.shape == (1, 2, 1, 1, 2)
    assert strategies.read(job.strategy) == strategies.read(FIXTURE)


@on_mesh((2,))
@pytest.mark.parametrize(
    ("build", "strategy"),
    [
        (normed, DP | {"recompute": ["*"], "zero": {"stage": 3}}),
        (small, DP | {"microbatches": 3, "zero": {"stage": 1}}),
        (small, {"mesh": {"pp": 2}, "microbatches": 4, "recompute": ["0", "3"]}),
        slow(small, {"mesh": {"pp": 2}, "microbatches": 4, "schedule": "interleaved"}),
        slow(small, {"mesh": {"pp": 2}, "microbatches": 4, "schedule": "zero_bubble", "recompute": ["*"]}),
        slow(llama, {"mesh": {"cp": 2}, "zero": {"stage": 3}, "recompute": ["model.layers.*"], "microbatches": 2}),
        slow(llama, {"mesh": {"pp": 2}, "microbatches": 4, "split_at": ["model.layers.1"]}),
    ],
)
def test_a_strategy_trains_as_one_device(mesh, build, strategy):
    assert_trains_as_one_device(build, strategy)


@on_mesh((2,))
def test_all_stages_of_zero_compute_alike_in_a_lower_precision(mesh):
    found = []
    for stage in range(4):
        model, loss_fn, batch = small()
        strategy = DP | {"zero": {"stage": stage}, "compute_dtype": "bfloat16", "microbatches": 2}
        job = sw.distribute(model, strategy, optimizer=adam)
        found.append(torch.stack(train(lambda: job.step(loss_fn, batch), job.optimizer)))  # noqa: B023
        assert found[-1].dtype is torch.bfloat16 and model[0][0].weight.dtype is torch.float32
    expected = torch.stack(on_one_device(*small())[0])
    torch.testing.assert_close(torch.stack(found).float(), expected.expand(4, 2), rtol=0.02, atol=0)


@on_mesh((2,))
def test_a_job_on_meta_loads_a_checkpoint_and_takes_a_sharded_loader(mesh, folder):
    model, loss_fn, batch = small()
    expected, _ = on_one_device(copy.deepcopy(model), loss_fn, batch)
    first = sw.distribute(model, DP | {"zero": {"stage": 2}}, optimizer=adam)
    train(lambda: first.step(loss_fn, batch), first.optimizer, steps=1)
    sw.save({"model": model, "optimizer": first.optimizer}, folder / "saved")

    job = sw.distribute(small()[0].to("meta"), DP | {"zero": {"stage": 3}, "microbatches": 2}, optimizer=adam)
    sw.load({"model": job.model, "optimizer": job.optimizer}, folder / "saved")
    (sharded,) = sw.shard_dataloader([batch], job.mesh, "dp")
    with torch.no_grad():
        torch.testing.assert_close(job.step(loss_fn, sharded), expected[1])
    assert all(parameter.grad is None for parameter in job.model.parameters())


@pytest.mark.slow
@on_mesh((2,), seconds=300)
def test_a_compiled_job_trains_as_one_device(mesh):
    model, loss_fn, batch = small()
    job = sw.distribute(model, DP | {"microbatches": 2, "recompute": ["1"]}, optimizer=adam)
    compiled = torch.compile(loss_fn, backend="aot_eager")
    losses = train(lambda: job.step(compiled, batch), job.optimizer)
    torch.testing.assert_close(losses, on_one_device(*small())[0])


@on_mesh((2,))
def test_microbatches_that_would_change_the_result_raise_unless_their_mean_is_asked_for(mesh):
    model, loss_fn, batch = normed()
    with pytest.raises(ValueError, match=r"random numbers.*weighting"):
        sw.distribute(model, DP | {"microbatches": 2}).step(loss_fn, batch)
    assert all(parameter.grad is None for parameter in model.parameters())
    model, loss_fn, batch = small()
    job = sw.distribute(model, DP | {"microbatches": 2})
    model.append(nn.Dropout())
    with pytest.raises(RuntimeError, match="drew random numbers"):
        job.step(loss_fn, batch)
    (model, loss_fn, batch), reference = small(), small()[0]
    loss = sw.distribute(model, DP | {"microbatches": 2, "weighting": "equal"}).step(loss_fn, batch)
    halves = [{key: value[rows] for key, value in batch.items()} for rows in (slice(4), slice(4, 7))]
    torch.testing.assert_close(loss, sum(loss_fn(reference, half) for half in halves) / 2)


@on_mesh((2,))
def test_a_strategy_that_does_not_fit_is_refused_on_all_ranks_before_any_change(mesh):
    model, sharded = small()[0], {"mesh": {"tp": 2}, "plan": {"0.0": {"column": "tp"}}}
    refusals = [
        ({"mesh": {"dp": 4}}, "has 4 ranks, and the job has 2"),
        (sharded | {"recompute": ["layers.*"]}, "matches no module"),
        (DP | {"plan": {"9": {"row": "tp"}}}, "matches no module"),
        ({"mesh": {"pp": 2}, "zero": {"stage": 3}, "recompute": ["0"], "split_at": ["7"]}, "not a submodule"),
        (DP | {"microbatches": 1 + sw.rank()}, "different strategies"),
        (DP | {"@version": 1 + sw.rank()}, "upgrade shardwise"),
    ]
    for strategy, message in refusals:
        with pytest.raises(ValueError, match=message):
            sw.distribute(model, strategy, optimizer=adam)
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
        assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(ValueError, match="distributed already"):
        sw.distribute(sw.distribute(model, DP).model, DP)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batches": 2}, "unknown key 'micro_batches'; did you mean 'microbatches'"),
        ({"mesh": {"data": 2}}, "unknown key 'data'"),
        ({"mesh": {"dp": 2.0}}, "whole number"),
        ({"zero": 3}, "is a dict"),
        ({"zero": {"stage": True}}, "ZeRO stage is True"),
        ({"zero": {"stage": 1, "dims": ["tp"]}}, "ZeRO dim is 'tp'"),
        ({"zero": {"offload": True}}, "without ZeRO"),
        ({"recompute": "layers.*"}, "list of names"),
        ({"compute_dtype": "int8"}, "compute_dtype"),
        ({"split_at": ["1"]}, "no pipeline"),
        ({"schedule": "fast"}, "schedule is 'fast'"),
    ],
)
def test_a_malformed_strategy_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        strategies.read(DP | change)


def test_a_file_reads_as_editors_save_it(tmp_path):
    path, clean = tmp_path / "strategy.json", FIXTURE.read_text(encoding="utf-8")
    for saved in (codecs.BOM_UTF8 + clean.replace("\n", "\r\n").encode(), clean.encode("utf-16")):
        path.write_bytes(saved)
        assert strategies.read(path) == strategies.read(json.loads(clean))
    for broken, message in ((clean[:-20], "cannot read .* line"), ('{"mesh": {"dp": 1, "dp": 2}}', "'dp' twice")):
        path.write_text(broken)
        with pytest.raises(ValueError, match=message):
            strategies.read(path)


class Branching(nn.Module):
    """Doubles its result if any row is marked in its own column."""

    def __init__(self, column):
        super().__init__()
        self.inner, self.column = nn.Linear(6, 6), column

    def forward(self, x, marks):
        if marks[:, self.column].any():
            return 2 * self.inner(x).tanh()
        return self.inner(x)


class Marked(nn.Module):
    def __init__(self, *columns):
        super().__init__()
        self.layers = nn.ModuleList(map(Branching, columns))

    def forward(self, x, marks):
        for layer in self.layers:
            x = layer(x, marks)
        return x.square().mean()


@on_mesh((2,))
@pytest.mark.parametrize("strategy", [DP | {"recompute": ["layers.*"]}, {"mesh": {"pp": 2}}], ids=str)
def test_microbatches_take_the_branches_of_the_whole_batch(mesh, strategy):
    reference = copy.deepcopy(model := Marked(0, 0))
    job = sw.distribute(model, strategy | {"microbatches": 3})
    for marked in ([3], [], [0], [3], []):
        x, marks = torch.randn(7, 6), torch.zeros(7, 1, dtype=torch.bool)
        marks[marked] = True
        (want := reference(x, marks)).backward()
        assert_same(job.step(lambda m, b: m(*b), (x, marks)), want.detach())
    assert_same(*([p.grad for p in each.parameters()] for each in (model, reference)))


@on_mesh((2,))
def test_a_line_that_branches_both_ways_raises(mesh):
    job, marks = sw.distribute(Marked(0, 0, 0, 0, 0, 1), DP | {"microbatches": 2}), torch.zeros(4, 2, dtype=torch.bool)
    marks[1, 1] = True
    with pytest.raises(ValueError, match=r"test_distribute.py:\d+, now one way"):
        job.step(lambda m, b: m(*b), (torch.randn(4, 6), marks))


@pytest.mark.slow
@on_mesh((2,))
@pytest.mark.parametrize("strategy", [DP, {"mesh": {"pp": 2}}], ids=str)
def test_a_llama_whose_first_microbatch_has_no_padding(mesh, strategy):
    def padded():
        model, loss_fn, batch = llama(use_cache=False)
        return model, loss_fn, batch | {"attention_mask": (batch["labels"] >= 0).long()}

    assert_trains_as_one_device(padded, strategy | {"microbatches": 4})
