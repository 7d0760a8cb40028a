"""Pipelines give one device's losses, gradients and draws."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from compare import Traffic, assert_same
from pipelined import CLOSE, blocks, check_steps, gradients, inputs, rows_on_y, squares, step_on_one_device
from ranks import on_cpu, on_mesh
from shardwise._comm import store
from small_model import SmallModel


@on_mesh((2,), (3,), (2, 2))
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_microbatches_of_any_number_and_shape(mesh, schedule):
    steps = [inputs(3, 3, 1, 3, 2), inputs(3), inputs(1, 4, 3)]
    check_steps(mesh, blocks(), squares, steps, rows_on_y(mesh), schedule=schedule)


@on_mesh((1, 2))
def test_one_stage(mesh):
    check_steps(mesh, blocks(), squares, [inputs(3, 2)] * 2, rows_on_y(mesh))


@on_mesh((2,))
def test_stages_in_another_order_than_ranks(mesh):
    pipe = check_steps(sw.ProcessMesh([1, 0], ["x"]), blocks(), squares, [inputs(3, 2, 2)] * 2)
    assert pipe.stage == 1 - sw.rank()


@on_mesh((2,), (2, 2))
def test_each_stage_holds_the_first_ranks_weights(mesh):
    torch.manual_seed(0)
    want = SmallModel()
    torch.manual_seed(sw.rank())
    model = SmallModel()
    before = list(model.parameters())
    pipe = sw.Pipeline(model, mesh, "x", split_at=["blocks.1"])
    assert all(old is new and isinstance(new, nn.Parameter) for old, new in zip(before, model.parameters()))
    assert model.head.weight is model.embed.weight
    assert pipe.meshes == (mesh[0], mesh[1])
    assert model.embed.weight.process_mesh == model.blocks[0].scale.process_mesh == mesh[0]
    assert model.norm.weight.process_mesh == model.blocks[1].scale.process_mesh == mesh[1]
    assert_same(dict(model.state_dict()), dict(want.state_dict()))


@on_mesh((2,), (3,), (2, 2))
def test_tied_weights_over_optimizer_steps_with_clipping(mesh):
    model, microbatches = SmallModel(), list(torch.randint(11, (3, 3, 5)))
    model.blocks[1].down.bias.requires_grad_(False)
    model.unused = nn.Linear(2, 2)
    reference = copy.deepcopy(model)

    def train(model, step):
        optimizer, seen = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), []
        for foreach in (None, False, True):
            seen.append(step(lambda model, ids: model(ids)))
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach).item())
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(foreach))
        return seen, list(model.parameters())

    pipe = sw.Pipeline(model, mesh, "x", split_at=["blocks.1", "head"][: mesh.size("x") - 1])
    got = train(model, lambda loss_fn: pipe.step(loss_fn, map(rows_on_y(mesh), microbatches)))
    assert_same(got, train(reference, lambda loss_fn: step_on_one_device(reference, loss_fn, microbatches)), **CLOSE)


@on_mesh((2,), (2, 2))
def test_dropout_draws_as_on_one_device(mesh):
    check_steps(mesh, blocks(make=nn.Dropout), squares, [inputs(3, 3, 3)] * 3, rows_on_y(mesh))


@on_mesh((2,))
def test_dropout_that_is_switched_on_later(mesh):
    def loss_fn(model, x):
        model[3][1].p = 0.5 if x[0, 0] else 0.0
        return squares(model, x)

    model = blocks(make=functools.partial(nn.Dropout, 0.0))
    check_steps(mesh, model, loss_fn, [[torch.zeros(2, 6)], [torch.zeros(2, 6)], inputs(2, 2)])


@on_mesh((2,))
def test_batch_norm_and_recurrent_layers(mesh):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.lstm, self.last = nn.BatchNorm1d(6), nn.LSTM(6, 6), nn.BatchNorm1d(6, affine=False)
            self.out = nn.Linear(6, 2)

        def forward(self, x):
            return self.out(self.last(self.lstm(self.first(x))[0]))

    check_steps(mesh, Model(), squares, [inputs(4, 4)] * 2, split_at=["lstm"])


class Experts(nn.Module):
    """Routing as it is often written: Python reads counts, a plain tensor gathers, and an attribute keeps a loss."""

    def __init__(self, keeps_loss):
        super().__init__()
        self.router, self.experts, self.keeps_loss = nn.Linear(6, 3), blocks(3), keeps_loss

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        weights, choices = shares.max(-1)
        result = torch.zeros(x.shape)
        for index in choices.unique().tolist():
            (rows,) = torch.where(choices == index)
            result.index_add_(0, rows, self.experts[index](x[rows]) * weights[rows, None])
        if self.keeps_loss:
            self.balance = shares.mean(0).square().sum()
        return x + result


@pytest.mark.slow
@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("keeps_loss", [False, True])
def test_expert_routing(mesh, keeps_loss):
    def loss_fn(model, x):
        total = torch.zeros(())
        total += squares(model, x)
        return total + sum(layer.balance for layer in model if keeps_loss)

    model = nn.Sequential(Experts(keeps_loss), Experts(keeps_loss))
    steps = [inputs(2, 2), inputs(2, 2, 2)]
    check_steps(mesh, model, loss_fn, steps, rows_on_y(mesh), split_at=["1"])


class Picking(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x[mask])


@on_mesh((2,))
def test_a_module_whose_result_has_as_many_rows_as_a_plain_mask_picks(mesh):
    model = nn.ModuleList([nn.Linear(6, 6), Picking(6, 6)])
    steps = [[(torch.randn(2, 3, 6), torch.arange(6).view(2, 3) < count)] for count in (2, 5)]
    check_steps(mesh, model, lambda model, batch: model[1](model[0](batch[0]), batch[1]).square().mean(), steps)


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(6))
        self.layers = blocks(3)

    def forward(self, x):
        first = self.layers[0](x)
        second = self.layers[1](first) + self.shift
        first += self.layers[2](second.detach()).detach()
        return first.sin() * second + self.shift


@on_mesh((3,))
def test_tensors_that_pass_over_a_stage_or_are_changed_by_a_later_one(mesh):
    model = Hourglass()
    model.layers[0][1] = nn.Identity()
    model.layers[1].insert(0, nn.Tanh())
    check_steps(mesh, model, squares, [inputs(2, 3)] * 2, split_at=["layers.1", "layers.2"])


@on_mesh((2,))
def test_a_module_that_changes_its_input(mesh):
    def loss_fn(model, x):
        hidden = model[0](x)
        return model[1](hidden).sum() + hidden.exp().sum()

    model = nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6)))
    check_steps(mesh, model, loss_fn, [inputs(2, 2)] * 2, split_at=["1"])


@on_mesh((2,))
def test_modules_registered_out_of_order(mesh):
    with pytest.warns(UserWarning, match="register the modules in the order"):
        check_steps(mesh, blocks(2), lambda model, x: squares(model[0], model[1](x)), [inputs(2, 2)] * 2)


@on_mesh((2,), (2, 2))
def test_plain_tensors_that_require_grad(mesh):
    model = blocks(2)
    reference, pipe = copy.deepcopy(model), sw.Pipeline(model, mesh, "x")
    leaves = [torch.tensor(0.5), *inputs(2, 3)]

    def run(step, put):
        scale, *microbatches = (leaf.clone().requires_grad_() for leaf in leaves)
        for _ in range(2):
            step(lambda model, x: squares(model, put(x * 2)) * scale.exp() + scale, microbatches)
        return scale.grad, [x.grad for x in microbatches]

    want = run(functools.partial(step_on_one_device, reference), lambda x: x)
    assert_same([run(pipe.step, rows_on_y(mesh)), gradients(model)], [want, gradients(reference)], **CLOSE)


@on_mesh((2,))
def test_a_frozen_first_stage(mesh):
    model = blocks(2)
    model[0].requires_grad_(False)
    check_steps(mesh, model, squares, [inputs(2, 2, 2)] * 2)


@on_mesh((2,))
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks(mesh, reentrant):
    def loss_fn(model, x):
        x = model[0](x)
        for block in model[1:]:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x.square().mean()

    model = blocks()
    model[3].append(nn.Dropout())
    check_steps(mesh, model, loss_fn, [inputs(2, 2, 2)] * 2)


@on_mesh((2,))
def test_autocast(mesh, device):
    def loss_fn(model, x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x).float().square().mean()

    check_steps(mesh, blocks(), loss_fn, [inputs(2, 2)] * 2)


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mesh, mode):
    model, ids = SmallModel(), list(torch.randint(11, (3, 2, 5)))
    reference, pipe = copy.deepcopy(model), sw.Pipeline(model, mesh, "x", split_at=["blocks.1"])
    with mode():
        got = [pipe.step(lambda model, x: model(x), map(rows_on_y(mesh), ids)) for _ in range(2)]
        want = step_on_one_device(reference, lambda model, x: model(x), ids)
    assert_same([got, gradients(model)], [[want] * 2, gradients(reference)], **CLOSE)


@on_mesh((3,), (2, 2))
def test_plain_calls_give_results_on_all_ranks(mesh):
    model, (x,) = nn.Sequential(*blocks(2, make=nn.Dropout), Experts(keeps_loss=False)), inputs(3)
    model[2].router.weight = model[0][0].weight = nn.Parameter(torch.randn(6, 6))
    model[2].router.bias, model[2].experts = None, blocks(6)
    reference = copy.deepcopy(model)
    sw.Pipeline(model, mesh, "x", split_at=["1", "2"][: mesh.size("x") - 1])

    def run(model, x):
        torch.manual_seed(1)
        result = model(x)
        result.square().sum().backward()
        with torch.no_grad():
            return result.sum().item(), model[1](x), gradients(model)

    assert_same(run(model, rows_on_y(mesh)(x)), run(reference, x), **CLOSE)


@on_mesh((2,))
def test_a_copy_of_a_pipelined_model_as_a_teacher(mesh):
    model = blocks()
    reference, pipe, microbatches = copy.deepcopy(model), sw.Pipeline(model, mesh, "x"), inputs(2, 2)

    def run(model, step):
        teacher = copy.deepcopy(model)
        for _ in range(2):
            loss = step(lambda model, x: (model(x) - teacher(-x)).square().mean(), microbatches)
        return loss, gradients(model), gradients(teacher)

    assert_same(run(model, pipe.step), run(reference, functools.partial(step_on_one_device, reference)), **CLOSE)


@on_mesh((2,))
def test_loss_fn_reads_values(mesh):
    seen = []

    def loss_fn(model, x):
        loss = squares(model, x)
        if sw.rank() == 1:
            loss.item()  # the stage that holds a value may read it alone
        seen.append(loss.item())
        return loss * 2 if loss > seen[0] else loss

    check_steps(mesh, blocks(), loss_fn, [inputs(2, 2, 2)] * 2)
    assert seen[6:] == pytest.approx(seen[:6], rel=1e-4)


@on_mesh((2,), (2, 2))
def test_tensors_that_loss_fn_adds_to_have_their_values_on_all_ranks(mesh):
    model, microbatches = blocks(2), inputs(2, 2)
    reference, pipe = copy.deepcopy(model), sw.Pipeline(model, mesh, "x")

    def run(step, put):
        total, behind_an_alias, table, rows = torch.zeros(()), torch.zeros(()), torch.zeros(2), put(torch.zeros(2, 6))

        def loss_fn(model, x):
            hidden = model[0](x)
            loss = squares(model[1], hidden)
            total.add_(hidden.detach().sum()).add_(loss.detach())
            behind_an_alias.data.add_(loss.detach())
            table[1].add_(loss.detach())
            rows.add_(hidden.detach())
            return loss

        for _ in range(2):
            step(loss_fn, microbatches)
        assert type(total) is torch.Tensor
        return total, behind_an_alias, table, rows.tolist()

    want = run(functools.partial(step_on_one_device, reference), lambda x: x)
    assert_same(run(pipe.step, rows_on_y(mesh)), want, **CLOSE)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scale):
        ctx.save_for_backward(x, weight, scale)
        return x @ weight * scale

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scale = ctx.saved_tensors
        return gradient @ weight.T * scale, x.T @ gradient * scale, (gradient * (x @ weight)).sum()


@on_mesh((2,))
def test_a_custom_function_with_arguments_from_two_stages_and_from_none(mesh):
    def loss_fn(model, x):
        return Product.apply(model(x), model[0][0].weight, x.sum()).square().mean()

    microbatches = [x.requires_grad_() for x in inputs(2, 2)]
    check_steps(mesh, blocks(2), loss_fn, [microbatches] * 2)


@on_mesh((2,))
def test_hooks_inside_other_stages_still_gather(mesh):
    gathered = []

    def loss_fn(model, x):
        gathered.clear()
        hooks = [block[0].register_forward_hook(lambda *call: gathered.append(call[2])) for block in model if x[0, 0]]
        loss = squares(model, x) + sum(hidden.abs().mean() for hidden in gathered)
        for hook in hooks:
            hook.remove()
        return loss

    check_steps(mesh, blocks(), loss_fn, [[torch.zeros(2, 6)], inputs(2, 2), inputs(2, 2)])


@on_cpu((2,))
def test_stages_work_at_the_same_time(mesh, folder):
    """The last stage starts on a micro-batch only once the first has begun the next, which one order forbids.

    It holds back its receive until then, so no send may block the host, as the stand-in's do.
    """

    def loss_fn(model, microbatch):
        name = f"{folder}/{run}/"
        index, x = microbatch
        if sw.rank() == 0:
            store.post(f"{name}{index}", None)
        elif index < 3:
            store.read(f"{name}{index + 1}")
        return squares(model, x)

    pipe = sw.Pipeline(blocks(make=nn.Dropout), mesh, "x")
    for run in range(2):  # noqa: B007
        assert pipe.step(loss_fn, enumerate(inputs(2, 2, 2, 2))).isfinite()


@on_mesh((2, 2))
def test_gradients_and_tied_weights_travel_once_in_a_step(mesh):
    class Large(Traffic):
        def collective(self, event, run):
            return super().collective(event, run) if event.nbytes >= 64 * 64 * 4 else run()

    model = blocks(2, width=64)
    model[1][0].weight = model[0][0].weight
    pipe = sw.Pipeline(model, mesh, "x", split_at=["1"])
    with Large() as traffic:
        pipe.step(squares, map(rows_on_y(mesh), inputs(2, 2, 2, 2, width=64)))
    assert traffic.kinds == ["send_recv", "all_reduce", "send_recv"]


@on_mesh((2, 2))
def test_steps_inside_no_sync(mesh):
    model, ids = SmallModel(), list(torch.randint(11, (2, 2, 5)))
    reference, pipe = copy.deepcopy(model), sw.Pipeline(model, mesh, "x", split_at=["blocks.1"])
    with sw.no_sync():
        pipe.step(lambda model, x: model(x), map(rows_on_y(mesh), ids))
    pipe.step(lambda model, x: model(x), map(rows_on_y(mesh), ids))
    for _ in range(2):
        step_on_one_device(reference, lambda model, x: model(x), ids)
    assert_same(gradients(model), gradients(reference), **CLOSE)
