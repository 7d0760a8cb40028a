"""What differs between ranks is never saved as if it did not."""

import math

import pytest
import torch
from torch import nn

import shardwise as sw
from checkpoints import assert_equal, assert_refused, model_on, on_first_rank, train
from ranks import on_cuda, on_mesh
from shardwise._cli import main
from shardwise._comm.error_sync import gather_from_all


def on_last_rank(change):
    if sw.rank() == sw.world_size() - 1:
        with torch.no_grad():
            change()


def memory_of(tensor):
    return (tensor.local() if isinstance(tensor, sw.DistTensor) else tensor).detach().view(-1)


def trained(mesh):
    model = model_on(mesh)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100)}
    train(**state, steps=1)
    return state


CHANGES = {
    "model/norm.bias differs": lambda model, **_: memory_of(model.norm.bias)[-1].add_(1e-3),
    "model/embed.weight differs": lambda model, **_: memory_of(model.embed.weight)[0].fill_(math.nan),
    "optimizer/state/0/step differs": lambda optimizer, model, **_: optimizer.state[model.embed.weight]["step"].add_(1),
    "optimizer/param_groups/0/lr is 0.01 on rank 0 and 0.02 on rank 3": lambda optimizer, **_: optimizer.param_groups[
        0
    ].update(lr=0.02),
    "scheduler/last_epoch is 1 on rank 0 and 2 on rank 3": lambda scheduler, **_: scheduler.step(),
}


@on_mesh((2, 2))
def test_a_difference_stops_the_save_and_keeps_the_old_checkpoint(mesh, folder):
    sw.save(trained(mesh) | {"step": 1}, folder)
    names = sorted(folder.rglob("*"))
    for message, change in CHANGES.items():
        state = trained(mesh)
        on_last_rank(lambda: change(**state))  # noqa: B023
        assert_refused(lambda: sw.save(state | {"step": 2}, folder, background=True), RuntimeError, message)  # noqa: B023
        if message.startswith("model/"):
            assert_refused(lambda: sw.full_state_dict(state["model"]), RuntimeError, message[6:])  # noqa: B023
    assert sorted(folder.rglob("*")) == names
    assert sw.load({"step": 0}, folder) == {"step": 1}


@on_mesh((2,))
def test_a_sharded_weight_that_one_rank_changed_is_not_saved(mesh, folder):
    weight = sw.ones(4, mesh, ["x"])
    on_last_rank(lambda: weight.mul_(0.5))
    with pytest.raises(RuntimeError, match="rank"):
        sw.save({"weight": weight}, folder)
    assert not list(folder.iterdir())


def check_rounding_passes_and_one_element_does_not(folder, device):
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        values = torch.linspace(-1, 1, 100_001, device=device).to(dtype)
        values[:2] = torch.tensor([math.nan, math.inf], device=device)
        on_last_rank(lambda: values.mul_(1 + torch.finfo(dtype).eps))  # noqa: B023
        sw.save({"x": values}, folder)
        on_last_rank(lambda: values[777].mul_(1.1))  # noqa: B023
        assert_refused(lambda: sw.save({"x": values}, folder), RuntimeError, "ranks 0 and 1, by up to 0.")  # noqa: B023
    counts = torch.tensor([2**60 + sw.rank()], device=device)
    assert_refused(lambda: sw.save({"counts": counts}, folder), RuntimeError, "counts differs")


@on_mesh((2,))
def test_last_bits_may_differ_but_no_single_element(mesh, folder):
    check_rounding_passes_and_one_element_does_not(folder, "cpu")


@on_cuda((2,))
def test_replicas_on_a_gpu_are_compared_there(mesh, folder):
    check_rounding_passes_and_one_element_does_not(folder, sw.device())


@on_mesh((2,))
def test_the_switch_turns_the_comparison_off(mesh, folder, monkeypatch):
    monkeypatch.setattr("shardwise._comm.lineage.checks_values", False)
    sw.save({"x": torch.tensor(sw.rank())}, folder)
    assert sw.load({"x": None}, folder)["x"] == 0


@on_mesh((2,))
def test_each_rank_gets_its_own_plain_values_back(mesh, folder, monkeypatch, capsys):
    own = {"log": {"step": 3, "losses": [] if sw.rank() else [0.5], "tokens": [7, sw.rank()]}, "names": set("abc")}
    sw.save(own | {"loss": 0.3 + sw.rank() * 1e-8}, folder)
    assert sw.load(dict.fromkeys([*own, "loss"]), folder) == own | {"loss": 0.3}

    def alone():
        assert main(["checkpoint", "show", str(folder)]) == 0
        assert "one value for each of 2 ranks" in capsys.readouterr().out

    on_first_rank(alone)


def test_plain_values_of_another_number_of_ranks_are_refused(request):
    path = request.config.rootpath / "tests/fixtures/checkpoint_v2"
    with pytest.raises(ValueError, match="own differed between the 4 ranks that saved it, and this job has 1"):
        sw.load({"own": None}, path)
    assert sw.load({"own": None}, path, strict=False, generators=False) == {"own": 0}


@on_mesh((2,))
def test_a_generator_that_is_seeded_by_rank_is_not_overwritten_with_the_first_ranks(mesh, folder):
    torch.manual_seed(sw.rank())
    sw.save({}, folder)
    sw.load({}, folder)
    assert len(set(gather_from_all(torch.rand(()).item()))) == 2


@on_mesh((2,))
def test_the_buffers_and_steps_of_a_pipeline_pass(mesh, folder):
    def build():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3))

    model = build()
    pipeline, optimizer = sw.Pipeline(model, mesh, "x", split_at=["2"]), torch.optim.NAdam(model.parameters())
    for _ in range(3):
        pipeline.step(lambda model, x: model(x)[0].sum(), list(torch.randn(2, 4, 2)))
        optimizer.step()
    sw.save({"model": model, "optimizer": optimizer}, folder)
    assert_equal(sw.full_state_dict(sw.load({"model": build()}, folder)["model"]), sw.full_state_dict(model))
