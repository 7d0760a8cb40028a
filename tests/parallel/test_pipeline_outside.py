"""Between steps, the tensors of different stages act as on one device."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn

import shardwise as sw
from compare import assert_same
from pipelined import CLOSE, blocks, inputs, rows_on_y, squares, step_on_one_device
from ranks import on_mesh
from shardwise._parallel.pipeline import reads

OTHERS = ["ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


def on_both(mesh, model, program, **options):
    """`program(model, step)` with a pipeline, against one device."""
    reference, microbatches = copy.deepcopy(model), inputs(2, 3)
    pipe = sw.Pipeline(model, mesh, "x", **options)
    got = program(model, lambda: pipe.step(squares, map(rows_on_y(mesh), microbatches)))
    want = program(reference, functools.partial(step_on_one_device, reference, squares, microbatches))
    assert_same([got, list(model.parameters())], [want, list(reference.parameters())], **CLOSE)


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adafactor", {}),
        ("Adafactor", {"foreach": True}),
        ("LBFGS", {"max_iter": 3, "line_search_fn": "strong_wolfe"}),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in OTHERS),
        *(pytest.param(name, {"foreach": True}, marks=pytest.mark.slow) for name in OTHERS if name != "Muon"),
    ],
    ids=str,
)
def test_any_optimizer_steps_a_pipeline(mesh, name, options):
    def train(model, step):
        parameters = [p for p in model.parameters() if p.ndim == 2 or name != "Muon"]
        optimizer = getattr(torch.optim, name)(parameters, **options)
        return [optimizer.step(lambda: model.zero_grad() or step()) for _ in range(2)]

    on_both(mesh, blocks(2), train)


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_values_and_vectors_of_all_stages(mesh, schedule):
    def program(model, step):
        step()
        first, last = model[0][0], model[3][0]
        norms = [p.grad.norm().item() for p in model.parameters()], last.bias.tolist(), bool(first.bias[0] > 0)
        vector = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(vector.detach().flip(0), model.parameters())
        with torch.no_grad():
            first.bias.add_(last.bias, alpha=last.bias.norm())
            last.bias.addcmul_(last.bias, last.bias, value=last.bias.sum())
        (first.weight * last.weight).sum().backward()
        return norms, vector.detach(), first.weight.grad, last.weight.grad, step()

    on_both(mesh, blocks(), program, schedule=schedule)


@on_mesh((2,))
def test_only_a_values_own_stage_may_read_it_alone(mesh):
    model = blocks(2)
    want, pipe = [p.sum().item() for p in model.parameters()], sw.Pipeline(model, mesh, "x")
    if sw.rank() == 0:
        assert model[0][0].bias.sum().item() == pytest.approx(want[1])
    assert [p.sum().item() for p in model.parameters()] == pytest.approx(want)
    if sw.rank() == 0:
        with pytest.raises(RuntimeError, match="did not run this line"):
            model[1][0].bias.sum().item()
    assert pipe.step(squares, inputs(2)).isfinite()


@on_mesh((2,), (2, 2))
def test_reading_only_some_of_a_stages_values_at_one_line_raises(mesh):
    model = blocks(2)
    pipe = sw.Pipeline(model, mesh, "x")
    for name, parameter in model[0].named_parameters():
        if pipe.stage == 0 or "bias" in name:
            parameter.sum().item()
    with pytest.raises(RuntimeError, match=r"read 2 of a stage's values at test_pipeline_outside.py:\d+ and .* read 1"):
        pipe.step(squares, inputs(2))
    assert pipe.step(squares, inputs(2)).isfinite()


@on_mesh((2,), (2, 2))
def test_an_equal_sub_mesh_is_no_stage(mesh):
    pipe = sw.Pipeline(blocks(2), mesh, "x")
    assert pipe.meshes[0] == mesh[0]
    own = sw.shard_tensor(torch.ones(1), mesh[0], [None])
    if mesh[0].coordinate is None:
        with pytest.raises(RuntimeError, match="outside the tensor's"):
            own.item()
    else:
        assert own.item() == 1
    assert sw.shard_tensor(torch.ones(1), pipe.meshes[0], [None]).item() == 1


@on_mesh((2,), (2, 2))
def test_tensors_on_an_equal_sub_mesh_mix_with_a_stage(mesh):
    def program(model, step):
        first, last = model[0][0], model[1][0]
        is_staged = isinstance(first.bias, sw.DistTensor)

        def placed(tensor, stage):
            return sw.shard_tensor(tensor, mesh[stage], [None]) if is_staged else tensor

        values = torch.linspace(0, 1, len(first.bias))
        scale, total = placed(values.clone(), 0).requires_grad_(), placed(values.clone(), 1)
        first.register_forward_hook(lambda module, args, result: result * scale)
        last.register_forward_hook(lambda module, args, result: result * scale + total)
        loss = step()
        with torch.no_grad():
            total.add_(last.bias.grad)
            first.bias.sub_(scale)
        last.bias.data = total
        total.mul_(2)
        shown = [sw.reshard(t, mesh, [None]) if is_staged else t for t in (total, scale.detach())]
        return loss, shown, (first.bias * scale).sum().item(), first.weight.grad

    on_both(mesh, blocks(2), program)


@on_mesh((2,))
def test_a_lone_read_ends_though_the_stage_waits_out_of_sight(mesh, monkeypatch):
    model = blocks(2)
    sw.Pipeline(model, mesh, "x")

    def read(seconds):
        monkeypatch.setattr(reads, "_SECONDS_TO_WAIT", seconds)
        return model[0][0].bias.isfinite().all().item()

    for is_alone in (True, False):
        with pytest.raises(RuntimeError, match="within 0.2 s") if is_alone and sw.rank() else contextlib.nullcontext():
            assert (is_alone and not sw.rank()) or read(0.2 if is_alone else 60)
        torch.distributed.barrier()


@on_mesh((2,), (2, 2))
def test_training_rolls_back_to_a_deep_copy_of_its_state(mesh):
    def program(model, step):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for number in range(5):
            losses.append(step())
            optimizer.step()
            optimizer.zero_grad()
            if number == 0:
                best = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            if number == 2:
                model.load_state_dict(best[0])
                optimizer.load_state_dict(best[1])
        return losses

    on_both(mesh, blocks(2), program)


@on_mesh((2, 2))
def test_gradients_that_zero_2_shards_mix_between_stages(mesh):
    def program(model, step):
        optimizer, parameters, found = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters()), []
        if isinstance(parameters[0], sw.DistTensor):
            sw.shard_optimizer(optimizer, mesh, "y", stage=2)
        for _ in range(2):
            step()
            found.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))
            parts = found[-1].clamp(max=found[-1].median()).split([parameter.numel() for parameter in parameters])
            for parameter, part in zip(parameters, parts):
                parameter.grad.copy_(part.view_as(parameter))
            optimizer.step()
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter)
        return found

    on_both(mesh, blocks(2), program)
