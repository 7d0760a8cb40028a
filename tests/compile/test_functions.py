"""Compiled functions of DistTensors give one device's results."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from compare import Traffic, assert_same, putter, same_as_one_device
from compiling import compiled, eager_nodes, ops_dispatched_by
from ranks import on_mesh


def block(x, up, down, gain):
    hidden = F.linear(F.layer_norm(x, (6,)) * gain, up).tanh()
    return x + F.linear(hidden, down)


def operands(put, rows=5):
    return [
        put(torch.randn(rows, 6), "y", requires_grad=True),
        put(torch.randn(7, 6), "x", requires_grad=True),
        put(torch.randn(6, 7), None, "x", requires_grad=True),
        torch.randn(6, requires_grad=True),
    ]


def with_gradients(function, tensors):
    result = function(*tensors)
    result.float().square().mean().backward()
    return result, [tensor.grad for tensor in tensors]


def check(mesh, function, make=operands, eager=0, **options):
    """`function` runs eagerly on one device, and compiled on the mesh, twice."""
    run = compiled(function, **{"fullgraph": True, **options})

    def program(put):
        found = []
        for _ in range(2):
            tensors = make(put)
            is_distributed = any(isinstance(tensor, sw.DistTensor) for tensor in tensors)
            found += [with_gradients(run if is_distributed else function, tensors), tensors, torch.rand(2)]
        return found

    with eager_nodes() as lines:
        same_as_one_device(mesh, program)
    assert len(lines) == eager, lines
    return run


@on_mesh((2,))
def test_a_graph_runs_without_dispatch_and_with_the_eager_collectives(mesh):
    run, tensors = check(mesh, block), operands(putter(mesh))
    assert not ops_dispatched_by(lambda: run(*tensors))
    kinds = []
    for function in (block, run):
        with Traffic() as traffic:
            with_gradients(function, tensors)
        kinds.append(traffic.kinds)
    assert sorted(kinds[0]) == sorted(kinds[1])


@pytest.mark.slow
@on_mesh((2,), (2, 2), seconds=300)
def test_inductor(mesh):
    check(mesh, lambda *tensors: checkpoint(block, *tensors, use_reentrant=False).cumsum(0), backend="inductor")


@pytest.mark.slow
@on_mesh((2,))
def test_backends_that_do_not_trace(mesh):
    check(mesh, block, backend="eager")
    check(mesh, block, backend=lambda module, examples: module.forward)


@pytest.mark.slow
@on_mesh((3,))
def test_uneven_and_empty_shards_and_every_collective(mesh):
    def function(x, y):
        product = x.t() @ x  # a partial sum, scattered by the next op
        return (product + y).softmax(0).t().cumsum(1) + x.amax(0) + x[1] + torch.linalg.vector_norm(y)

    def make(put):
        return [put(torch.randn(2, 4), "x", requires_grad=True), put(torch.randn(4, 4), "x", requires_grad=True)]

    check(mesh, function, make)


@pytest.mark.slow
@on_mesh((2,))
def test_shapes_layouts_and_numbers_that_change(mesh):
    put, scaled = putter(mesh), lambda x, scale: (x * scale).sum(0) / len(x)
    run = compiled(scaled, fullgraph=True)

    def compare(rows, specs, scale):
        x = torch.randn(rows, 4)
        with torch._dynamo.config.patch(recompile_limit=4):
            assert_same(run(put(x, *specs), scale), scaled(x, scale))

    for case in [(4, ["x"], 2.0), (4, [None, "x"], 2.0), (5, ["x"], 3.0), (6, ["x"], 3.0), (6, ["x"], 4.0)]:
        compare(*case)
    compare(7, ["x"], 4.0)
    with pytest.warns(UserWarning, match="recompile_limit"):
        compare(8, ["x"], 4.0)


@on_mesh((2,))
def test_what_cannot_be_traced_runs_eagerly_also_under_autocast(mesh):
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = x @ w
            return (y * y[y > 0].max()) @ w

    def make(put):  # small integers, whose products and sums are exact
        return [put(torch.eye(4)[torch.randperm(4)], "x", requires_grad=True), torch.randint(2, (4, 4)).float()]

    check(mesh, function, make, eager=1)


@pytest.mark.slow
@on_mesh((2,))
def test_writes_reach_inputs_and_views(mesh):
    def function(x, state, alias):
        state.mul_(0.5).add_(x.detach())
        y = x * alias
        y[1] *= 2
        return (y + state)[3]

    def make(put, is_alias):
        state = put(torch.randn(4, 3), "x")
        return [put(torch.randn(4, 3), "x", requires_grad=True), state, state[:] if is_alias else state + 1]

    for is_alias in (False, True):
        run = compiled(function)

        def program(put, is_alias=is_alias, run=run):
            x, state, alias = tensors = make(put, is_alias)
            before = state.cumprod(0)
            result = (run if isinstance(x, sw.DistTensor) else function)(*tensors)
            return result, torch.autograd.grad(result.sum(), x), state, alias, before, state.cumprod(0)

        same_as_one_device(mesh, program)


@on_mesh((2,))
def test_a_returned_view_stays_one_with_its_base(mesh):
    x = putter(mesh)(torch.zeros(4, 2), "x")
    row, column = compiled(lambda x: (x[3], x[:, 0]))(x)
    row += 1
    column += 2
    assert x.tolist() == [[2, 0], [2, 0], [2, 0], [3, 1]] and row.tolist() == [3, 1]


@pytest.mark.slow
@on_mesh((2,))
def test_dropout_draws_as_one_device_also_under_checkpointing(mesh):
    def make(put):
        return [put(torch.randn(4, 6), "x", requires_grad=True), torch.randn(6, 6, requires_grad=True)]

    check(mesh, lambda x, w: F.dropout(x @ w, 0.5) + torch.rand_like(x), make)
    check(mesh, lambda *tensors: checkpoint(lambda *t: F.dropout(block(*t)), *tensors, use_reentrant=False))


@pytest.mark.slow
@on_mesh((2,))
def test_functions_and_custom_ops(mesh):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return -gradient @ w.t(), x.t() @ gradient

    @torch.library.custom_op("compiled_tests::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(-1, keepdim=True)

    centre.register_fake(torch.empty_like)
    centre.register_autograd(lambda ctx, gradient: centre(gradient))
    ruled = sw.register_rule(centre, "... d -> ... d", whole="d")

    def make(put):
        return [put(torch.randn(4, 6), "x", requires_grad=True), torch.randn(6, 6, requires_grad=True)]

    with sw.strict():
        check(mesh, lambda x, w: ruled(centre(Reverse.apply(x, w)).sin()), make)


@on_mesh((2,))
def test_reshard_and_full_are_part_of_the_graph(mesh):
    def function(x):
        columns = sw.reshard(sw.shard_tensor(x * 2, mesh, ["x", None]), mesh, [sw.Shard(1)])
        return columns, columns.full()

    x = torch.randn(4, 6, requires_grad=True)
    with eager_nodes() as lines:
        columns, full = compiled(function, fullgraph=True)(x)
    assert not lines and columns.placements == (sw.Shard(1),) and type(full) is torch.Tensor
    assert_same([columns, full, torch.autograd.grad(full.sum(), x)], [2 * x, 2 * x, torch.full_like(x, 2)])


@on_mesh((2,))
@pytest.mark.parametrize(
    "question",
    [
        lambda y: isinstance(y, sw.DistTensor),
        lambda y: type(y) is sw.DistTensor,
        lambda y: hasattr(y, "placements"),
        lambda y: getattr(y, "process_mesh", None) is not None,
        lambda y: len(y.local()) == 2,
    ],
    ids=["isinstance", "type", "hasattr", "getattr", "local"],
)
def test_code_that_asks_about_layouts_gets_the_true_answer(mesh, question):
    x = putter(mesh)(torch.ones(4), "x")
    assert compiled(lambda x: x + 1 if question(x * 2) else x - 1)(x).tolist() == [2] * 4


@on_mesh((2,))
def test_trace_and_strict_see_compiled_collectives(mesh):
    x, run = putter(mesh)(torch.randn(4, 4), "x"), compiled(lambda x: torch.linalg.matrix_exp(x) + 1, fullgraph=True)
    with sw.trace() as first:
        run(x)
    with sw.trace() as second:
        run(x)
    for trace in (first, second):
        (record,) = trace.records
        assert (record.kind, record.op, record.before) == ("all_gather", "linalg_matrix_exp", "[4/x, 4]")
    with sw.strict(), pytest.raises(RuntimeError, match="matrix_exp would gather"):
        run(x)


@pytest.mark.slow
@on_mesh((2,))
def test_an_index_that_no_rank_holds_raises(mesh):
    table, run = putter(mesh)(torch.randn(6, 3), "x"), compiled(F.embedding, fullgraph=True)
    run(torch.tensor([0, 5]), table)
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(torch.tensor([0, 6]), table)


@pytest.mark.slow
@on_mesh((2, 2))
def test_a_sub_mesh(mesh):
    check(mesh[1], lambda x, up, down, gain: block(x, up, down, gain.detach()))
    run = compiled(block)
    same_as_one_device(mesh[1], lambda put: with_gradients(run, operands(put)))


@on_mesh((2,))
@pytest.mark.parametrize("differs", ["tensor", "number", "nothing"])
def test_ranks_that_differ_are_caught(mesh, differs):
    x, own = putter(mesh)(torch.ones(4), "x"), 2.0 + sw.rank()
    run = compiled(lambda x, plain, scale, mine: ((x * (plain * scale)).sum(), mine + 1), fullgraph=True)
    arguments = x, torch.full((4,), own if differs == "tensor" else 2.0), own if differs == "number" else 2.0
    if differs == "nothing":
        assert [result.item() for result in run(*arguments, torch.tensor(own))] == [16, own + 1]
    else:
        with pytest.raises(RuntimeError, match="differs between ranks" if differs == "tensor" else "different tensors"):
            run(*arguments, torch.zeros(()))[0].item()  # on a GPU the verdict may come only now


@pytest.mark.slow
@on_mesh((2,))
def test_ranks_may_compile_at_different_times(mesh):
    put, run = putter(mesh), compiled(lambda x: x.reshape(x.shape[0], -1).sum() / x.shape[0], fullgraph=True)
    if sw.rank() == 0:
        run(torch.ones(3, 2))  # after which Dynamo makes the size an input of the graph
    assert run(put(torch.ones(4, 2), "x")).item() == 2


@pytest.mark.slow
@on_mesh((2,))
def test_gradients_and_data_as_attributes_and_inference_mode(mesh):
    def update(x):
        with torch.no_grad():
            x.sub_(0.5 * x.grad)
        x.data.mul_(2)
        x.grad = None

    def replace(x):
        x.data = x.data + 1

    def program(put):
        x = put(torch.randn(4, 2), "x", requires_grad=True)
        steps = [
            torch.compile(f, backend="aot_eager") if type(x) is sw.DistTensor else f
            for f in (update, replace, torch.sin)
        ]
        for _ in range(2):
            x.square().sum().backward()
            steps[0](x)
            steps[1](x)
        with torch.inference_mode():
            return x, x.grad, steps[2](x * 2)

    same_as_one_device(mesh, program)


@on_mesh((2,))
@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_generators_that_differ_matter_only_to_a_program_that_draws(mesh, rate):
    x = putter(mesh)(torch.ones(2, 1, 3, 4), "x")
    run = compiled(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=rate) * 2, fullgraph=True)
    with torch.random.fork_rng(), pytest.raises(RuntimeError, match="generator") if rate else contextlib.nullcontext():
        torch.manual_seed(sw.rank())
        assert run(x).sum().item() == 48
