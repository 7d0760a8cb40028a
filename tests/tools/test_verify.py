"""`verify` finds each kind of fault, on every rank, and nothing where there is none."""

import contextlib
import copy
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pipelined
import shardwise as sw
import training
from compare import Traffic, assert_same, putter, same_as_one_device
from ranks import on_mesh
from shardwise._tools.verify import meetings
from shardwise._tools.verify.board import Board, Seat
from shardwise._tools.verify.watcher import Verifier

pytestmark = pytest.mark.filterwarnings("error:verify could not check")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a busy machine a rank may be late for reasons of its own."""
    monkeypatch.setattr(meetings, "SECONDS_TO_WAIT_AT_AN_OP", 100)


@contextlib.contextmanager
def stops(pattern, lines_below=1):
    """The block runs under `verify`, and must fail at that line of it."""
    line = inspect.currentframe().f_back.f_back.f_lineno + lines_below
    with pytest.raises(RuntimeError, match=rf"(?s)test_verify.py:{line}\b.*{pattern}"), sw.verify():
        yield


def own_batch(*shape):
    return torch.randn(*shape) + sw.rank()


# ---- faults


@on_mesh((2,), (2, 2))
def test_a_wrong_rule(mesh):
    normalise = sw.register_rule(lambda x: x / x.sum(-1, keepdim=True), "n d -> n d")
    rows, columns = putter(mesh)(torch.rand(4, 6), "x"), putter(mesh)(torch.rand(4, 6), None, "x")
    with stops("differs from one device.*its result.*check_rule", lines_below=2):
        normalise(rows)
        normalise(columns)
        pytest.fail("it went on")


@on_mesh((2,))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rule_that_is_wrong_only_in_backward(mesh, dtype):
    centre_gradient = sw.register_rule(lambda x: x - (x.mean(0) - x.mean(0).detach()), "n -> n")
    x = putter(mesh)(torch.randn(6, dtype=dtype), "x", requires_grad=True)
    with stops("the gradient of tensor argument 0"):
        centre_gradient(x)


@on_mesh((2,))
def test_a_wrong_rule_for_indices(mesh):
    order = sw.register_rule(lambda x: x.argsort(), "n -> n")
    x = putter(mesh)(torch.randn(6), "x")
    with stops("differs from one device"):
        order(x)


@on_mesh((2, 2))
def test_a_fault_on_a_sub_mesh_stops_the_ranks_outside(mesh):
    normalise = sw.register_rule(lambda x: x / x.sum(), "n -> n")
    x = sw.shard_tensor(torch.rand(6), mesh[0], ["y"])
    with stops("differs from one device"):
        y = normalise(x)
        sw.reshard(normalise(y), mesh[1], ["y"])


@on_mesh((2,), (2, 2))
@pytest.mark.parametrize("rows", [lambda: 4, lambda: 4 + sw.rank()], ids=["values", "shapes"])
def test_plain_tensors_that_differ(mesh, rows):
    weight, batch = putter(mesh)(torch.randn(6, 6), "x"), {"features": own_batch(rows(), 6)}
    with stops(r"batch\['features'\].*from_local.*shard_dataloader"):
        batch["features"] @ weight


@on_mesh((2,))
def test_a_plain_tensor_that_differs_in_one_element_late_in_a_run(mesh):
    weight, scale = putter(mesh)(torch.randn(300), "x"), torch.ones(300)
    with stops("differs between ranks 0 and 1", lines_below=3):
        for step in range(12):
            scale[7] += 0.01 * sw.rank() * (step == 11)
            weight * scale


@on_mesh((2,))
def test_a_tensor_that_was_sharded_from_different_ones(mesh):
    with stops("was sharded to.*from_local", lines_below=2):
        x = sw.shard_tensor(own_batch(4, 2), mesh, ["x", None])
        x.relu()


@on_mesh((2,))
def test_stages_that_get_different_batches(mesh):
    pipe = sw.Pipeline(pipelined.blocks(2), mesh, "x")
    with pytest.raises(RuntimeError, match="differs between ranks 0 and 1"), sw.verify():
        pipe.step(pipelined.squares, [own_batch(3, 6)])


@on_mesh((2, 2))
def test_replicas_that_have_diverged(mesh):
    weight = putter(mesh)(torch.randn(4, 6), "x")
    weight.local()[0, 0] += 1e-3 * (sw.rank() == 3)
    with stops("`weight`.*replicas have diverged between ranks 2 and 3"):
        weight.tanh()


@on_mesh((2,))
def test_a_write_that_makes_replicas_diverge(mesh):
    weight = putter(mesh)(torch.randn(4))
    with stops("differs from one device|replicas that have diverged"):
        weight.add_(sw.rank())


@on_mesh((2,))
def test_generators_that_differ(mesh):
    x = putter(mesh)(torch.randn(8), "x")
    torch.manual_seed(sw.rank())
    with stops("generators of ranks 0 and 1 differ"):
        F.dropout(x)


@on_mesh((2,), (2, 2))
def test_different_collectives_of_one_size(mesh):
    first, second = (putter(mesh)(torch.randn(4, 4), "x") for _ in range(2))
    with stops("all_gather of 64 bytes for full of `first`.*`second`", lines_below=2):
        if sw.rank() == 0:
            first.full()
        else:
            second.full()
    with stops("`first`.*`second`"):
        (second if sw.rank() else first).full()


@on_mesh((2, 2))
def test_collectives_of_different_groups_that_wait_for_each_other(mesh):
    tensors = [putter(mesh)(torch.randn(4), name) for name in "xy"]
    with pytest.raises(RuntimeError, match="different collectives"), sw.verify():
        for tensor in tensors if sw.rank() in (0, 3) else reversed(tensors):
            tensor.full()


@on_mesh((3,))
def test_a_collective_that_one_rank_runs_alone(mesh):
    x = putter(mesh)(torch.randn(6), "x")
    with stops("the end of verify", lines_below=2):
        if sw.rank() == 0:
            x.sum()


@on_mesh((2,))
def test_an_error_on_one_rank_frees_the_others(mesh):
    x = putter(mesh)(torch.randn(6), "x")
    with pytest.raises(RuntimeError if sw.rank() else KeyError, match="lost"), sw.verify():
        if sw.rank() == 0:
            raise KeyError("lost")
        x.sum()


# ---- no false alarms


@on_mesh((3,), (2, 2))
def test_results_gradients_and_draws_stay_those_of_one_device(mesh):
    def program(put):
        x, w = put(torch.randn(5, 6), "x", "y", requires_grad=True), put(torch.randn(6, 4), "y", requires_grad=True)
        hidden = F.dropout(x @ w + torch.randn(4), 0.3).add_(1)
        hidden[3].mul_(2)
        hidden = checkpoint(lambda h: F.dropout(h.sin()), hidden, use_reentrant=False)
        loss = F.cross_entropy(hidden, torch.tensor([0, 1, 2, 3, 0])) + torch.rand_like(x).t().sum(1).max()
        loss.backward()
        return loss, x.grad, w.grad, torch.rand(3)

    with Verifier() as verifier:
        same_as_one_device(mesh, program)
    assert verifier.checked >= 14


@on_mesh((2,))
def test_other_tools_see_only_the_programs_own_work(mesh):
    def work():
        x = putter(mesh)(torch.randn(4, 6), None, "x", requires_grad=True)
        with Traffic() as traffic, FlopCounterMode(display=False) as counter, sw.strict():
            (x @ x.t()).tanh().sum().backward()
        return traffic.kinds, counter.get_total_flops()

    with sw.verify():
        verified = work()
    assert verified == work()


@on_mesh((2, 2))
def test_what_one_device_does_not_define(mesh):
    x = putter(mesh)(torch.randn(4, 6), "x")
    with Verifier() as verifier:
        with sw.random_mode("fast"):
            F.dropout(x)
        buffer = sw.shard_tensor(own_batch(4, 6), mesh, ["x", None])  # as if from `empty`
        buffer.t().clone()
        buffer[0] = x[0]
        buffer.zero_().add(x)
        torch.empty_like(x).copy_(x)
        torch.addmm(own_batch(4, 4), x, x.t(), beta=0)
        torch.add(x, x, out=own_batch(4, 6))
        x.view_as(own_batch(6, 4)).to(own_batch(1).double())
    assert verifier.checked >= 12


@on_mesh((3,))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_that_cancel(mesh, dtype):
    terms = 1000 * torch.randn(50, 4).to(dtype)
    x = putter(mesh)(torch.cat([terms, -terms.flip(0)]), "x", requires_grad=True)
    with Verifier() as verifier:
        (x.sum(0) > 0).any()
        x.mean().sign()
        x.softmax(0).sum(0)
    assert verifier.checked == 7


@on_mesh((2, 2))
def test_rules_and_local_code_of_the_users(mesh):
    product = sw.register_rule(lambda a, b: a @ b, "m k, k n -> m n", summed="k")

    def program(put):
        x, w = put(torch.randn(4, 6), "x", "y", requires_grad=True), put(torch.randn(6, 2), "y", requires_grad=True)
        square = (
            sw.local_map(torch.square, [["x", None]], ["x", None]) if isinstance(x, sw.DistTensor) else torch.square
        )
        loss = square(product(x, w)).mean()
        return loss, torch.autograd.grad(loss, [x, w])

    with sw.verify():
        same_as_one_device(mesh, program)


@on_mesh((2, 2))
def test_sub_meshes(mesh):
    data, scale = torch.randn(4, 6), torch.randn(6, requires_grad=True)
    double = sw.register_rule(lambda x: 2 * x, "... -> ...")
    with Verifier() as verifier:
        first = sw.shard_tensor(data, mesh[0], [None, "y"], requires_grad=True)
        second = sw.reshard(double(first * scale), mesh[1], ["y", None])
        second.sum().backward()
        if mesh[1].coordinate is not None:
            second.detach().cos().mean()
    assert verifier.checked == (2 if sw.rank() < 2 else 4)  # mul and double; sum, detach, cos and mean
    assert_same([scale.grad, first.grad], [2 * data.sum(0), 2 * scale.detach().expand(4, 6)])


@on_mesh((2,), (2, 2))
def test_one_rank_may_log_alone(mesh):
    x, logged = putter(mesh)(torch.randn(4, 6), "x"), []
    with Verifier() as verifier:
        for step in range(3):
            loss = x.sin().mean()
            if sw.rank() == 0:
                logged += [loss.item(), (loss * 2 + torch.tensor(step)).item()]
            if sw.rank() == 0:
                x.full()
            else:
                x.full()
    assert verifier.checked == 6
    assert len(logged) == 6 * (sw.rank() == 0)


@on_mesh((2,))
def test_a_rank_that_works_alone_while_the_others_wait_out_of_sight(mesh, monkeypatch):
    monkeypatch.setattr(meetings, "SECONDS_TO_WAIT_AT_AN_OP", 0.1)
    x = putter(mesh)(torch.randn(4), "x")
    warning = (
        pytest.warns(UserWarning, match="could not check 2 sharded ops") if sw.rank() else contextlib.nullcontext()
    )
    with warning, sw.verify():
        if sw.rank() == 1:
            x.sin().cos()
        dist.barrier()


@on_mesh((2, 2), seconds=300)
def test_a_training_step_of_a_llama_with_tp_dp_and_zero_3(mesh):
    model, ids = pipelined.tiny_llama(num_hidden_layers=1), torch.randint(16, (3, 5))
    reference = copy.deepcopy(model)
    want = training.train(training.adam(reference.parameters()), lambda: pipelined.language_loss(reference, ids), 1)
    with Verifier() as verifier:
        optimizer = training.with_zero(sw.parallelize(model, mesh, pipelined.megatron_plan("y")), mesh, 3)
        got = training.train(optimizer, lambda: pipelined.language_loss(model, training.rows(ids, mesh)), 1)
    assert verifier.checked > (100 if ids.is_cpu else 90)  # on a GPU one op steps all parameters
    training.assert_same([*got, *model.parameters()], [*want, *reference.parameters()])


@on_mesh((2,))
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_data_parallel_training(mesh, stage):
    def losses(mesh):
        model = training.mlp(1)
        batch = training.rows(torch.randn(5, 6), mesh)
        return training.train(training.with_zero(model, mesh, stage), lambda: model(batch).square().mean(), 2)

    with sw.verify():
        got = losses(mesh)
    training.assert_same(got, losses(None))


@on_mesh((2,), (2, 2))
def test_a_pipeline(mesh):
    model = nn.Sequential(*pipelined.blocks(2), nn.Dropout())
    steps = [pipelined.inputs(4, 4) for _ in range(2)]
    with Verifier() as verifier:
        pipelined.check_steps(mesh, model, pipelined.squares, steps, pipelined.rows_on_y(mesh))
    assert verifier.checked >= 8


def test_it_is_a_decorator_that_needs_no_mesh():
    assert sw.verify()(lambda: torch.ones(2).sum())() == 2


# ---- the board


def test_an_op_that_fewer_ranks_run_gives_way():
    board, ranks = Board(), (0, 1, 2)
    for rank, topic in enumerate(["next", "next", "log"]):
        board.arrive(rank, Seat(topic, "op", ranks, ranks, ""))
    assert board.answers == {2: None}
    board.arrive(2, Seat("next", "op", ranks, ranks, "", note="late"))
    assert board.answers == {rank: {0: None, 1: None, 2: "late"} for rank in ranks}


def test_a_rank_that_never_comes_to_a_collective_is_named():
    board = Board()
    board.arrive(0, Seat((0, 1), "collective", (0, 1), (0, 1), "train.py:7"))
    board.give_up(0)
    assert board.failure == "rank 0 waited in vain for rank 1 at train.py:7"
