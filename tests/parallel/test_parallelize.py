import collections
import copy
import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import shardwise as sw
from jobs import wait_until
from ranks import on_mesh
from shardwise._comm.observer import Observer
from small_model import PLAN_V1, SmallModel


class Watch(Observer):
    def __init__(self, look=lambda event: event.kind):
        self.look, self.seen = look, []

    def collective(self, event, run):
        self.seen.append(self.look(event))
        return run()


def full(tensor):
    return tensor.full() if isinstance(tensor, sw.DistTensor) else tensor


def full_state(model):
    return {name: full(tensor) for name, tensor in model.state_dict().items()}


def seeded_model(seed):
    torch.manual_seed(seed)
    return SmallModel().double()


def train(model, optimizer, batches):
    losses = []
    for ids in batches:
        loss = model(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@on_mesh((1,), (2,), (3,), (2, 2))
def test_an_optimizer_made_earlier_trains_as_on_one_device(mesh):
    reference, model = seeded_model(0), seeded_model(0)
    optimizer = torch.optim.AdamW(model.parameters())
    assert sw.parallelize(model, mesh, PLAN_V1) is model
    batches = torch.randint(11, (3, 2, 5))
    expected = train(reference, torch.optim.AdamW(reference.parameters()), batches)
    if mesh.ndim == 2:
        batches = [sw.shard_tensor(ids, mesh, ["y", None]) for ids in batches]
    assert_close(train(model, optimizer, batches), expected)
    assert_close(full_state(model), reference.state_dict())


@on_mesh((2,))
def test_only_named_tensors_change_and_they_keep_what_they_were(mesh):
    model = SmallModel()
    model.mix.bias.requires_grad_(False)
    model.mix.weight.no_decay = True
    before = dict(model.named_parameters())
    sw.parallelize(model, mesh, PLAN_V1)
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in before.items()]
    assert model.head.weight is model.embed.weight
    assert isinstance(model.head.weight, sw.DistTensor) and isinstance(model.head.weight, nn.Parameter)
    assert isinstance(model.blocks[0].scale, sw.DistTensor) and not isinstance(model.blocks[0].scale, nn.Parameter)
    assert type(model.norm.weight) is type(model.blocks[0].down.bias) is nn.Parameter
    assert model.mix.weight.requires_grad and not model.mix.bias.requires_grad
    assert model.mix.weight.no_decay


@on_mesh((2,))
def test_fused_parts_are_sharded_alike_in_full_units(mesh):
    model = SmallModel()
    weight = model.blocks[0].gate_up.weight.detach().clone()
    sw.parallelize(model, mesh, PLAN_V1)
    rows = [[0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]][sw.rank()]
    assert torch.equal(model.blocks[0].gate_up.weight.local(), weight[rows])


@on_mesh((3,))
def test_ranks_start_from_the_first_rank_of_the_mesh(mesh):
    mesh = sw.ProcessMesh([2, 0, 1], dim_names=["x"])
    model = seeded_model(sw.rank())
    model.register_buffer("flags", torch.tensor([sw.rank() == 2]).expand(3), persistent=False)
    sw.parallelize(model, mesh, {"embed": {"vocab": "x"}})
    assert_close(full_state(model), seeded_model(2).state_dict(), rtol=0, atol=0)
    assert model.flags.tolist() == [True] * 3


@on_mesh((3,))
def test_a_rank_outside_the_mesh_takes_no_part(mesh):
    part = sw.ProcessMesh([1, 2], dim_names=["x"])
    model = seeded_model(sw.rank())
    with Watch() as watch:
        sw.parallelize(model, part, PLAN_V1)
    assert model.embed.weight.process_mesh == part
    if sw.rank() == 0:
        assert watch.seen == []
    else:
        assert_close(full_state(model), seeded_model(1).state_dict())


@on_mesh((2,))
def test_gradients_that_exist_are_kept(mesh):
    reference, model, ids = seeded_model(0), seeded_model(0), torch.randint(11, (2, 5))
    reference(ids).backward()
    model(ids).backward()
    sw.parallelize(model, mesh, PLAN_V1)
    reference(ids).backward()
    model(ids).backward()
    assert_close([full(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()])


@on_mesh((2,))
def test_the_whole_model_ends_on_the_ranks_device(mesh):
    model = sw.parallelize(SmallModel().cpu(), mesh, PLAN_V1)
    assert {tensor.device for tensor in model.state_dict().values()} == {sw.device()}


@on_mesh((2,))
def test_a_meta_model_is_sharded_without_communication(mesh):
    with torch.device("meta"):
        model = SmallModel()
    with Watch() as watch:
        sw.parallelize(model, mesh, PLAN_V1)
    assert watch.seen == []
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert model.head.weight is model.embed.weight
    assert model.head.weight.local().shape == [(6, 4), (5, 4)][sw.rank()]


@on_mesh((2,))
def test_each_full_weight_is_freed_before_the_next_is_sent(mesh):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    storages = [StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()]

    def freed_so_far(event):
        sent = [kind for kind, _ in watch.seen].count("broadcast")
        wait_until(lambda: all(s.expired() for s in storages[:sent]))  # gloo's thread lets go just after the wait
        return event.kind, sum(storage.expired() for storage in storages)

    with Watch(freed_so_far) as watch:
        sw.parallelize(model, mesh, {"*": {"column": "x"}})
    assert [freed for kind, freed in watch.seen if kind == "broadcast"] == [0, 1, 2]
    wait_until(storages[-1].expired)
    assert all(storage.expired() for storage in storages)


@on_mesh((2,))
def test_a_second_plan_shards_other_tensors_only(mesh):
    model = sw.parallelize(seeded_model(0), mesh, {"embed": {"vocab": "x"}})
    sw.parallelize(model, mesh, {"mix": {"row": "x"}})
    assert_close(full_state(model), seeded_model(0).state_dict())
    with pytest.raises(ValueError, match="head.weight is already a DistTensor"):
        sw.parallelize(model, mesh, {"head": {"vocab": "x"}})


@on_mesh((2,))
@pytest.mark.parametrize(
    ("hold", "message"),
    [
        (lambda weight: weight.view(-1), "cannot be converted in place"),
        (lambda weight: weight * weight, "cannot be converted in place"),
        (weakref.ref, "cannot be converted in place"),
        (lambda weight: weight.register_hook(print), "has gradient hooks"),
        (lambda weight: weight.register_post_accumulate_grad_hook(print), "has gradient hooks"),
    ],
    ids=["view", "graph", "weakref", "hook", "accumulate-hook"],
)
def test_a_weight_that_cannot_be_converted_is_refused_before_anything_happens(mesh, hold, message):
    model = SmallModel()
    _held = hold(model.mix.weight)
    with Watch() as watch, pytest.raises(ValueError, match=f"mix.weight {message}"):
        sw.parallelize(model, mesh, PLAN_V1)
    assert watch.seen == []
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


@on_mesh((2,))
def test_different_models_are_refused_on_every_rank(mesh):
    model = nn.Linear(4, 6 + sw.rank())
    with pytest.raises(ValueError, match=r"rank 0 has weight \[6, 4\].* rank 1 has weight \[7, 4\]"):
        sw.parallelize(model, mesh, {"": {"row": "x"}})
    assert type(model.weight) is nn.Parameter


class Returns(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, first, second=None):
        return self.pack(first, second)


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


Pair = collections.namedtuple("Pair", "first second")


@on_mesh((2,))
@pytest.mark.parametrize("key", ["1", "second"])
def test_an_input_is_found_however_it_is_passed(mesh, key):
    model = copy.deepcopy(sw.parallelize(Returns(Pair), mesh, {"": {"inputs": {key: ["x", None]}}}))
    x = torch.randn(3, 2)
    for first, second in (model(x, x), model(x, second=x), model(second=x, first=x)):
        assert first is x
        assert list(second.placements) == [sw.Shard(0)]
        assert torch.equal(second.full(), x)
    assert model(x).second is model(x, None).second is None


@on_mesh((2,))
@pytest.mark.parametrize(
    ("pack", "key", "second_of"),
    [
        (lambda a, b: b, "0", lambda output: output),
        (lambda a, b: (a, b), "1", lambda output: output[1]),
        (lambda a, b: [a, b], "1", lambda output: output[1]),
        (Pair, "second", lambda output: output.second),
        (Record, "second", lambda output: output.second),
        (lambda a, b: {"first": a, "second": b}, "second", lambda output: output["second"]),
        (lambda a, b: {"first": a, "second": b}, "1", lambda output: output["second"]),
    ],
    ids=["tensor", "tuple", "list", "namedtuple", "dataclass", "dict", "dict-by-position"],
)
def test_an_output_is_resharded_inside_its_container(mesh, pack, key, second_of):
    model = sw.parallelize(Returns(pack), mesh, {"": {"outputs": {key: [None, "x"]}}})
    x = sw.shard_tensor(torch.randn(3, 2), mesh, ["x", None])
    output = model(x, x)
    assert type(output) is type(pack(x, x))
    assert list(second_of(output).placements) == [sw.Shard(1)]
    assert torch.equal(second_of(output).full(), x.full())


@on_mesh((2,))
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"inputs": ["x"]}, "input 'first' of module '0': .* has 1 specs"),
        ({"inputs": {"second": ["x"]}}, "input 'second' of module '0': it is a str"),
        ({"outputs": {"third": ["x"]}}, "output 'third' of module '0', which has only 'first', 'second'"),
    ],
)
def test_a_layout_that_does_not_fit_a_call_names_its_module(mesh, entry, message):
    model = sw.parallelize(nn.Sequential(Returns(Pair)), mesh, {"0": entry})
    with pytest.raises(ValueError, match=message):
        model[0](torch.randn(3, 2), "text")
