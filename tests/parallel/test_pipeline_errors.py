"""Bad input and failures in a pipeline raise on every rank, and leave it usable."""

import copy
import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from compare import assert_same
from pipelined import CLOSE, any_transport, blocks, gradients, inputs, rows_on_y, squares, step_on_one_device  # noqa: F401
from ranks import on_mesh
from shardwise._comm import late_checks


@on_mesh((3,))
def test_bad_arguments_change_nothing(mesh):
    model = blocks()
    for message, dim, options in [
        ("no dim 'pp'", "pp", {}),
        ("no schedule 'zigzag'", "x", {"schedule": "zigzag"}),
        ("give a positive integer", "x", {"schedule": "interleaved", "stages_per_rank": 0}),
        ("a rank has one stage", "x", {"stages_per_rank": 2}),
        ("too few for 6 stages", "x", {"schedule": "interleaved"}),
        ("2 stages for each rank; name 5", "x", {"schedule": "interleaved", "split_at": ["1", "2"]}),
        ("give a list of module names", "x", {"split_at": "1"}),
        ("makes 2 stages, but mesh dim 'x' has size 3", "x", {"split_at": ["1"]}),
        ("'7', which is not a submodule", "x", {"split_at": ["1", "7"]}),
        ("has '2' before '1'", "x", {"split_at": ["2", "1"]}),
        ("rank 1 for .*make them agree", "x", {"split_at": ["1", "3" if sw.rank() else "2"]}),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.Pipeline(model, mesh, dim, **options)
    with pytest.raises(ValueError, match="a mesh of all 3 ranks"):
        sw.Pipeline(model, sw.ProcessMesh([0, 1], ["x"]), "x")
    assert not any(isinstance(parameter, sw.DistTensor) for parameter in model.parameters())

    tied = blocks()
    tied[3][0].weight = nn.Parameter(tied[0][0].weight.detach().t())
    with pytest.raises(ValueError, match="memory"):
        sw.Pipeline(tied, mesh, "x")
    with pytest.raises(ValueError, match="too few for 3 stages"):
        sw.Pipeline(blocks(2), mesh, "x")
    with pytest.raises(ValueError, match="ranks 0 and 2 differ"):
        sw.Pipeline(blocks(width=4 + sw.rank() // 2), mesh, "x")
    with pytest.raises(ValueError, match=r"0\.0\.weight is sharded as"):
        sw.Pipeline(sw.parallelize(blocks(), mesh, {"0.0": {"column": "x"}}), mesh, "x")
    sw.Pipeline(model, mesh, "x")
    with pytest.raises(ValueError, match="already in a Pipeline"):
        sw.Pipeline(model, mesh, "x")


def fails_on(rank, kind=KeyError):
    def loss_fn(model, x):
        if sw.rank() == rank and len(x) == 3:
            raise kind("no such row")
        loss = squares(model, x)
        return loss * loss.item()

    return loss_fn


def reads_alone(model, x):
    loss = squares(model, x)
    if sw.rank() == 0:
        loss.item()
    return loss


def fails_before_a_move(model, x):
    if sw.rank() == 0:
        raise IndexError("out of range")
    loss = squares(model, x)
    torch.zeros(2)[0].add_(loss.detach())
    return loss


def writes_through_a_view(model, x):
    hidden = model[0](x) + 1
    hidden.view(-1).add_(model[-1](x).view(-1))
    return hidden.sum()


@on_mesh((3,))
@pytest.mark.usefixtures("any_transport")
def test_a_step_that_fails_raises_on_all_ranks_and_the_next_one_works(mesh):
    model, good = blocks(3), inputs(2, 2, 3, 2)
    reference, pipe = copy.deepcopy(model), sw.Pipeline(model, mesh, "x")
    want = step_on_one_device(reference, fails_on(None), good), gradients(reference)
    for kind, message, loss_fn, microbatches in [
        (ValueError, "no micro-batches", squares, []),
        (ValueError, "not one Tensor", squares, good[0]),
        (ValueError, r"returned \[2, 6\]", lambda model, x: model(x), good),
        (RuntimeError, "does not require grad", lambda model, x: squares(model, x).detach(), good),
        (ValueError, "rank 0 has 4 micro-batches and rank 1 has 3", squares, good[sw.rank() % 2 :]),
        (RuntimeError, "sent another", squares, inputs(2 + sw.rank())),
        *((KeyError, "no such row", fails_on(rank), good) for rank in range(3)),
        (KeyboardInterrupt, "no such row", fails_on(1, KeyboardInterrupt), good),
        (RuntimeError, "did not run this line", reads_alone, good),
        (RuntimeError, "within one stage", lambda model, x: checkpoint(squares, model, x, use_reentrant=False), good),
        (RuntimeError, "backward pass of their own", lambda model, x: squares(model, x).backward(), good),
        (RuntimeError, "x.new_zeros", lambda model, x: torch.zeros(2)[0].add_(squares(model, x)), good),
        (RuntimeError, "parameter or buffer of stage 0", lambda m, x: m[0][0].bias.data.add_(m(x)[0].detach()), good),
        (IndexError, "out of range", fails_before_a_move, good),
        (RuntimeError, "changed in place by a later", writes_through_a_view, good),
        (RuntimeError, "only move to a later", lambda model, x: sw.reshard(model(x), mesh[0], [None] * 2).sum(), good),
    ]:
        with pytest.raises(kind, match=message):
            pipe.step(loss_fn, microbatches)
        model.zero_grad()
        assert_same([pipe.step(fails_on(None), good), gradients(model)], want, **CLOSE)


@on_mesh((2, 2))
def test_a_kernel_that_refuses_its_values_raises_on_all_stages(mesh, device):
    if device.type != "cpu":
        pytest.skip("a CUDA kernel's failure ends its process")
    pipe = sw.Pipeline(nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 6)), mesh, "x")
    with pytest.raises(IndexError, match="out of range"):
        pipe.step(squares, [sw.shard_tensor(ids, mesh, ["y"]) for ids in ([0, 1], [2, 3], [0, 4])])


@on_mesh((2,), (2, 2))
def test_ctrl_c_ends_a_step_on_all_ranks_wherever_it_finds_each(mesh):
    model, microbatches = blocks(2), inputs(1, 2, 3, 4)
    reference, pipe = copy.deepcopy(model), sw.Pipeline(model, mesh, "x")

    def interrupted(model, x):
        if len(x) == sw.rank() + 1:
            signal.raise_signal(signal.SIGINT)
        return squares(model, x)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with pytest.raises(KeyboardInterrupt):
        pipe.step(interrupted, map(rows_on_y(mesh), microbatches))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    model.zero_grad()
    got = pipe.step(squares, map(rows_on_y(mesh), microbatches)), gradients(model)
    assert_same(got, (step_on_one_device(reference, squares, microbatches), gradients(reference)), **CLOSE)


@on_mesh((2,), (2, 2))
def test_stages_with_other_microbatches_or_other_generators_raise(mesh):
    pipe, put, (x,) = sw.Pipeline(blocks(2), mesh, "x"), rows_on_y(mesh), inputs(2)
    microbatches = [{"x": put(x)}, {"x": put(x + pipe.stage)}]
    with pytest.raises(RuntimeError, match=r"Pipeline\.step"):
        pipe.step(lambda model, batch: (model(batch["x"]) - batch["x"]).sum(), microbatches)
        late_checks.finish()  # on a GPU the verdict may come later
    random.seed(pipe.stage)
    assert pipe.step(squares, [put(x)]).isfinite()
    with pytest.raises(RuntimeError, match="a draw from python"):
        pipe.step(lambda model, x: squares(model, x * random.random()), [x])


class Moody(nn.Linear):
    drops = False

    def forward(self, x):
        return nn.functional.dropout(super().forward(x), training=Moody.drops)


@on_mesh((2,))
def test_a_skipped_module_that_does_something_new_raises(mesh, monkeypatch):
    pipe = sw.Pipeline(nn.Sequential(nn.Linear(6, 6), Moody(6, 6)), mesh, "x")
    pipe.step(squares, inputs(2))
    monkeypatch.setattr(Moody, "drops", True)
    with pytest.raises(RuntimeError, match=r"'1' draws random numbers.*skip_modules=False"):
        pipe.step(squares, inputs(2))


@on_mesh((2,))
def test_backward_passes_in_different_orders_raise(mesh):
    leaves = [sw.shard_tensor(x, mesh[0], [None, None], requires_grad=True) for x in inputs(2, 2)]
    losses = [sw.reshard(leaf, mesh[1], [None, None]).square().sum() for leaf in leaves]
    with pytest.raises(RuntimeError, match="different collectives"):
        losses[sw.rank()].backward()
