"""ZeRO stage 3: when weights are gathered and freed, and the ways in which models use them."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from ranks import on_mesh
from shardwise._autograd import buckets
from shardwise._parallel.zero.layers import find_layers
from training import Traffic, adam, assert_same, gradients, is_sharded_along_x, mlp, replicate, rows, train, with_zero


class Weights(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the living storages of full 6 x 6 weights that products have read."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default) and args[-1].shape == (6, 6):
            self.storages[id(args[-1].untyped_storage())] = args[-1].untyped_storage()
            self.most = max(self.most, len(self.storages))
        return op(*args, **kwargs or {})


@on_mesh((2,))
@pytest.mark.parametrize("way", ["trained", "frozen", "autocast"])
def test_weights_are_freed_after_each_layer_without_the_garbage_collector(mesh, way, device):
    model = sw.fully_shard(mlp(4).requires_grad_(way != "frozen"), mesh, "x")
    x = rows(torch.randn(4, 6), mesh).requires_grad_()
    with Weights():
        model(x)  # the first use of a dispatch mode imports much, and leaves frames behind
    gc.disable()
    try:
        with Weights() as weights, Traffic() as traffic:
            with torch.autocast(device.type, torch.bfloat16, enabled=way == "autocast"):
                loss = model(x).sum()
            assert not weights.storages
            loss.backward()
    finally:
        gc.enable()
    assert (weights.most, len(weights.storages)) == (1, 0)
    assert traffic.kinds == {"all_gather": 8} | ({} if way == "frozen" else {"reduce_scatter": 1})


@on_mesh((2,))
def test_the_next_layer_is_on_its_way_in_both_directions(mesh):
    model, x, started = sw.fully_shard(mlp(), mesh, "x"), rows(torch.randn(4, 6), mesh), []
    model(x)

    def note(module, args, output):
        started.append(traffic.kinds["all_gather"])
        output.register_hook(lambda _: started.append(traffic.kinds["all_gather"]))

    for layer in model:
        layer[0].register_forward_hook(note)
    with Traffic() as traffic:
        model(x).sum().backward()
    assert started == [2, 3, 3, 5, 6, 6]


class Unusual(nn.Module):
    """Reads other modules' weights, writes its own, skips and repeats layers, and keeps a loss on the side."""

    def __init__(self):
        super().__init__()
        self.layers, self.scale = mlp(4), nn.Parameter(torch.tensor(2.0))
        self.extra = nn.ParameterList([torch.randn(6)])
        self.layers[3].register_forward_hook(lambda module, args, output: setattr(self, "side", output.mean()))

    def forward(self, x, skips):
        with torch.no_grad():
            self.layers[0][0].weight.clamp_(-0.2, 0.2)
        self.extra[0].data = self.extra[0].data * 0.5
        x = self.layers[0](self.layers[0](x)) * self.extra[0] * self.scale
        if not skips:
            x = self.layers[1](x)
        self.layers[3](x)
        return F.linear(x, self.layers[2][0].weight).square().mean()


@on_mesh((3,))
def test_weights_that_are_used_in_unusual_ways(mesh):
    def run(mesh):
        model, skips = Unusual(), iter([False, True, False])
        x = rows(torch.randn(2, 6), mesh)

        def loss_fn():
            outside = F.linear(x, model.layers[1][0].weight).square().mean() + model.layers[2][0](x).sum()
            return model(x, next(skips)) + model.side + outside

        return [*train(with_zero(model, mesh, 3), loss_fn), *model.parameters()]

    assert_same(run(mesh), run(None))


@on_mesh((2,))
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["layer", "inside a layer", "function", "model"])
def test_checkpointing(mesh, reentrant, part):
    class Layer(nn.Linear):
        def forward(self, x):
            if part == "function":
                return checkpoint(lambda x: F.linear(x, self.weight, self.bias).tanh(), x, use_reentrant=reentrant)
            return checkpoint(self.inner, x, use_reentrant=reentrant) if part == "inside a layer" else self.inner(x)

    def run(mesh):
        model = nn.Sequential(*(Layer(6, 6) for _ in range(3)))
        for layer, inner in zip(model, mlp(), strict=True):
            layer.inner, layer.weight, layer.bias = inner, inner[0].weight, inner[0].bias
        with_zero(model, mesh, 3)
        if mesh:
            assert is_sharded_along_x(model[0].weight)
        hidden = x = rows(torch.randn(4, 6), mesh).requires_grad_()
        with Traffic() as traffic:
            for piece in model if part == "layer" else [model]:
                is_wrapped = part in ("layer", "model")
                hidden = checkpoint(piece, hidden, use_reentrant=reentrant) if is_wrapped else piece(hidden)
            hidden.square().sum().backward()
        assert part == "model" or traffic.kinds["all_gather"] == (6 if mesh else 0)
        return [x.grad, *gradients(model)]

    assert_same(run(mesh), run(None))


@on_mesh((2,))
def test_compute_dtype_over_float32_masters(mesh):
    model, reference = sw.fully_shard(mlp(), mesh, "x", compute_dtype=torch.bfloat16), mlp().bfloat16()
    x = torch.randn(4, 6)
    with Traffic() as traffic:
        output = model(rows(x, mesh))
    rows_counted = 1 if x.is_cpu else 2  # on the CPU an all-to-all moves only the other rank's row
    assert sum(event.nbytes for event in traffic.events) == rows_counted * 3 * 21 * 2
    output.sum().backward()
    reference(x.bfloat16()).sum().backward()
    assert_same([output], [reference(x.bfloat16())], atol=1e-2)
    assert_same(gradients(model), [gradient.float() for gradient in gradients(reference)], atol=2e-2, rtol=2e-2)
    assert {p.dtype for p in model.parameters()} == {torch.float32}


@on_mesh((2,))
def test_second_derivatives_and_a_retained_graph(mesh):
    def run(mesh):
        model = mlp()
        with_zero(model, mesh, 3)
        loss = model(rows(torch.randn(4, 6), mesh)).square().sum()
        loss.backward(retain_graph=True)
        found = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(gradient.square().sum() for gradient in found).backward()
        return gradients(model)

    assert_same(run(mesh), run(None), atol=1e-4)


@on_mesh((2,))
def test_errors_of_one_device_and_a_clean_start_after_them(mesh):
    reference, model, x = mlp(), sw.fully_shard(mlp(), mesh, "x"), torch.randn(4, 6)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(rows(x[:, :5], mesh))
    assert is_sharded_along_x(model[0][0].weight)
    for changed in ("weight", "output"):
        output = model(rows(x, mesh))
        with torch.no_grad():
            (model[1][0].weight if changed == "weight" else output).mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()
    model.zero_grad()
    model(rows(x, mesh)).sum().backward()
    reference(x).sum().backward()
    assert_same(gradients(model), gradients(reference))


@on_mesh((2,))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_between_steps(mesh, mode):
    def run(mesh):
        model, x, seen = mlp(), torch.randn(4, 6), []
        optimizer = with_zero(model, mesh, 3)
        for _ in range(2):
            with mode():
                seen += [model(x), model(rows(x, mesh))]
            train(optimizer, lambda: model(rows(x, mesh)).sum(), steps=1)
        return seen

    assert_same(run(mesh), run(None))


@on_mesh((2,))
def test_it_starts_from_the_first_ranks_weights_and_keeps_an_earlier_optimizer(mesh):
    reference, model = mlp(), mlp()
    sw.parallelize(model, mesh, {"0.0.weight": [None, None]})
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(sw.rank())
    optimizer, x = adam(model.parameters()), torch.randn(4, 6)
    sw.fully_shard(model, mesh, "x")
    assert_same(
        train(optimizer, lambda: model(rows(x, mesh)).sum()),
        train(adam(reference.parameters()), lambda: reference(x).sum()),
    )


@on_mesh((2,))
def test_a_meta_model_and_a_deep_copy(mesh, device):
    reference, x = mlp(), torch.randn(4, 6)
    with torch.device("meta"), Traffic() as traffic:
        model = mlp()
        sw.fully_shard(model, mesh, "x")
    assert not traffic.events and model[0][0].weight.is_meta
    model.to_empty(device=device).load_state_dict(reference.state_dict())
    model(x)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model[0][0].weight)
    with Traffic() as traffic:
        twin(rows(x, mesh)).sum().backward()
    reference(x).sum().backward()
    assert traffic.kinds == {"all_gather": 6, "reduce_scatter": 1} and gradients(model) == [None] * 6
    assert_same(gradients(twin), gradients(reference))


@on_mesh((2,))
def test_the_gradient_of_the_weight_that_a_module_sees(mesh):
    reference, model, x = mlp(), sw.fully_shard(mlp(), mesh, "x"), torch.randn(4, 6)
    seen, weights = [], []
    model[0][0].register_forward_pre_hook(lambda module, _: module.weight.register_hook(seen.append) and None)
    model[1][0].register_forward_pre_hook(lambda module, _: weights.append(module.weight))
    loss = model(rows(x, mesh)).sum()
    seen += torch.autograd.grad(loss, weights, retain_graph=True)
    loss.backward()
    reference(x).sum().backward()
    assert_same(seen, [reference[1][0].weight.grad, reference[0][0].weight.grad])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)

    def forward(self, x):
        result = self.base(x)
        return result + self.up(self.down(x.to(self.down.weight.dtype))).to(result.dtype)


@on_mesh((2,))
@pytest.mark.parametrize("when", ["before", "after", "both"])
def test_adapters_on_a_frozen_base_of_another_dtype(mesh, when):
    def run(mesh):
        model = mlp().double().requires_grad_(False)
        if mesh and when != "after":
            sw.fully_shard(model, mesh, "x")
        for layer in model:
            layer[0] = Adapted(layer[0])
        if mesh and when != "before":
            sw.fully_shard(model, mesh, "x")
        x = rows(torch.randn(4, 6).double(), mesh)
        with Traffic() as traffic:
            losses = train(adam(model.parameters()), lambda: model(x).square().mean())
        assert traffic.kinds["all_reduce" if when == "before" else "reduce_scatter"] == (3 if mesh else 0)
        return [*losses, *model.parameters()]

    assert_same(run(mesh), run(None))


@on_mesh((2,))
def test_stock_modules_that_keep_or_borrow_weights(mesh):
    def run(mesh):
        torch.manual_seed(0)
        model = nn.ModuleList(
            [nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), nn.GRU(6, 6, batch_first=True)]
        )
        model.append(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)))
        x = rows(torch.randn(4, 3, 6), mesh)
        losses = train(with_zero(model, mesh, 3), lambda: model[2](model[1](model[0](x))[0]).square().mean())
        return [*losses, *model.parameters()]

    assert_same(run(mesh), run(None), atol=1e-4)


@on_mesh((2, 2))
def test_a_weight_that_the_plan_sharded_along_the_same_dim_stays_as_it_is(mesh):
    model = sw.parallelize(replicate(mlp()[:1], mesh).append(nn.Linear(6, 6)), mesh, {"1.weight": [None, "x"]})
    seen = []
    model[1].register_forward_hook(lambda module, *_: seen.extend([module.weight.placements, module.bias.placements]))
    sw.fully_shard(model, mesh, "x")(torch.randn(4, 6))
    assert seen == [(sw.Shard(1), sw.Replicate()), (sw.Replicate(), sw.Replicate())]


def test_layers_are_list_items_and_large_modules():
    with torch.device("meta"):
        model = nn.Module()
        model.embed, model.norm, model.body = nn.Embedding(1024, 512), nn.LayerNorm(512), nn.Module()
        model.body.blocks = mlp(8, 512)
        model.stages = nn.Sequential(mlp(8, 512))
    assert find_layers(model) == [model.embed, *model.body.blocks, *model.stages[0]]


@on_mesh((2,))
def test_ranks_that_run_different_layers_raise(mesh):
    model, x = sw.fully_shard(mlp(), mesh, "x"), rows(torch.randn(4, 6), mesh)
    with pytest.raises(RuntimeError, match=r"(?si)rank 0.*rank 1"):
        model[sw.rank()](x)
    assert_same([model(x)], [mlp()(x.full())])


@on_mesh((2,))
def test_full_gradients_are_freed_before_their_reduce_scatter_starts(mesh, monkeypatch):
    monkeypatch.setattr(buckets, "SCATTERED_BUCKET_BYTES", 1000)
    terms, alive, add = [], [], buckets._Bucket.add

    def noting(bucket, way, given, deliver):
        terms.append(weakref.ref(given[0].untyped_storage()))
        add(bucket, way, given, deliver)

    class Watch(Traffic):
        def collective(self, event, run):
            if event.kind == "reduce_scatter":
                alive.append(sum(term() is not None for term in terms))
            return run()

    monkeypatch.setattr(buckets._Bucket, "add", noting)
    loss = sw.fully_shard(mlp(4), mesh, "x")(rows(torch.randn(4, 6), mesh)).square().sum()
    with Watch():
        loss.backward()
    assert len(terms) == 8 and alive == [0]
