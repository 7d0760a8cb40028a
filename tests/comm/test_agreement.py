"""Ranks that differ get an error that names the cause, and ranks that only seem to differ do not."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import cuda_standin
import planted
import shardwise as sw
from compare import Traffic
from jobs import start as start
from ranks import on_cuda, on_mesh, standin
from shardwise._comm import agreement, lanes, late_checks, lineage, samples, store
from shardwise._utils import callsite
from shardwise._utils.patching import patched

HERE = r"test_agreement.py:\d+"
BATCH = "differs between ranks.*from_local.*shard_dataloader"
MESHES = (2,), (2, 2)


@pytest.fixture(autouse=True)
def afresh(setting):
    """A job that has been stopped is not meant to go on, but these ranks serve the next test."""
    yield
    lineage.histories().clear()
    for lane in lanes.current().all.values():
        lane.has_drifted = lane.must_mend = lane.is_mended = False


def side(mesh):
    return mesh.coordinate[0]


def stopped(pattern):
    return pytest.raises(RuntimeError, match=f"(?s)^(?=.*rank .: .*{HERE}.*rank .: .*{HERE}).*({pattern})")


def model_on(mesh, dropout=0.0):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Dropout(dropout), nn.LayerNorm(6))
    return sw.parallelize(model, mesh, {"0": {"column": "x"}, "2": {"row": "x"}})


def rows_on(mesh, rows=4):
    return sw.shard_tensor(torch.randn(rows, 6), mesh, ["x", None])


def train(model, optimizer, batch):
    loss = (model(batch) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@on_mesh(*MESHES)
def test_another_collective_comes_next(mesh):
    x = rows_on(mesh)
    with stopped("if rank == 0"):
        x.full() if side(mesh) else x.sum()
    assert x.sum().item() == pytest.approx(x.full().sum().item(), abs=1e-5)


@on_mesh(*MESHES)
@pytest.mark.parametrize(
    "work",
    [
        lambda x, y, side: (y if side else x).sum(),
        lambda x, y, side: (x.sin() if side else x.cos()).sum(),
        lambda x, y, side: x[:, side].sum(),
        lambda x, y, side: x.div(y, rounding_mode=["floor", "trunc"][side]).sum(),
        lambda x, y, side: x.roll(-1 - side, 1)[:, 0].sum(),
        lambda x, y, side: (side and x[:, 0].zero_(), x.sum()),
        lambda x, y, side: (side and x.data.neg_(), x.full()),
        lambda x, y, side: (side and torch.neg(y, out=x), x.tolist()),
    ],
    ids=["tensor", "op", "index", "option", "negative", "view", "data", "out"],
)
def test_the_same_collective_on_other_tensors(mesh, work):
    x, y = (sw.ones((4, 6), mesh, ["x", None]) for _ in range(2))
    with stopped("different tensors"):
        work(x, y, side(mesh))


@on_mesh(*MESHES)
@pytest.mark.parametrize("kind", [float, int, numpy.float32])
def test_a_python_number(mesh, kind):
    with stopped(rf"{HERE}: mul reads a Python number.*\(-1.* against -2.*shardwise.agree"):
        rows_on(mesh).mul(kind(-1 - side(mesh))).sum()


class Labelled(nn.Parameter):
    pass


OPERANDS = {
    "complex": lambda x, own: x * complex(1, own),
    "numpy's complex": lambda x, own: x.mul(numpy.complex64(own + 2j)),
    "a subclass": lambda x, own: x * Labelled(torch.full((6,), own + 1.0)),
    "sparse values": lambda x, own: torch.mm((torch.eye(4) * (own + 1)).to_sparse(), x),
    "sparse indices": lambda x, own: torch.mm(torch.eye(4).roll(own, 0).to_sparse_csr(), x),
}


@on_mesh((2,))
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", OPERANDS)
def test_operands_of_rarer_kinds(mesh, name):
    if "sparse" in name and cuda_standin.is_loaded():
        pytest.skip("the stand-in has no sparse tensors")
    OPERANDS[name](rows_on(mesh), 1).sum().item()
    with stopped("differs between ranks"):
        OPERANDS[name](rows_on(mesh), sw.rank()).sum().item()


@on_mesh(*MESHES)
@pytest.mark.parametrize("rows", [4, 20000])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_batch_for_each_rank(mesh, rows, is_sharded):
    model, batch = model_on(mesh), torch.randn(rows, 6) + side(mesh)
    with stopped(BATCH):
        model(sw.shard_tensor(batch, mesh, ["x", None]) if is_sharded else batch).sum().item()


@on_mesh((2, 2))
def test_replicas_that_are_given_rows_of_their_own(mesh):
    def total(rows):
        return model_on(mesh)(sw.from_local(torch.full((2, 6), float(rows)), mesh, ["y", None])).sum().item()

    assert total(mesh.coordinate[1]) == pytest.approx(0, abs=1e-4)
    with stopped("from_local reads a shard.*mesh.coordinate"):
        total(sw.rank())


@on_mesh((2,))
def test_one_token_of_a_large_batch(mesh):
    ids = torch.zeros(64, 512, dtype=torch.long)
    ids[7, 101] = sw.rank()
    with stopped(BATCH):
        sw.shard_tensor(ids, mesh, ["x", None]).sum().item()


@on_mesh((2,))
def test_targets_that_meet_the_full_output(mesh):
    model = model_on(mesh)
    with stopped(r"gradient of full\(\)"):
        for _ in range(2):
            (model(torch.ones(2, 6)).full() * (torch.arange(6) + sw.rank())).sum().backward()
        late_checks.finish()  # on a GPU the verdict may come later, and nothing here reads a value


@on_mesh(*MESHES)
def test_a_draw_whose_result_is_read_at_once(mesh):
    model = model_on(mesh, dropout=0.5)
    torch.rand(side(mesh))
    with stopped("generator's state.*torch.Generator"):
        model(torch.ones(4, 6))


@on_mesh(*MESHES)
@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_scheduler_on_one_rank(mesh, make, is_plain):
    model = nn.Linear(6, 6) if is_plain else model_on(mesh)
    optimizer = make(model.parameters(), lr=1e-7 * (1 + side(mesh)))
    with stopped("Python number|as lr.*schedulers"):
        for _ in range(2):
            train(model, optimizer, rows_on(mesh))


@on_mesh(*MESHES)
@pytest.mark.parametrize("is_plain", [False, True])
def test_one_element_of_a_replicated_weight(mesh, is_plain):
    model = nn.Sequential(nn.Linear(6, 999), nn.Linear(999, 2))
    if not is_plain:
        model[0].weight = sw.shard_tensor(model[0].weight, mesh, [None, None])
    optimizer, weight = torch.optim.SGD(model.parameters(), 1e-3), model[0].weight.data
    train(model, optimizer, rows_on(mesh))
    (weight if is_plain else weight.local())[500, 2] += side(mesh)
    with stopped("replicated weight"):
        for _ in range(16):
            train(model, optimizer, rows_on(mesh))


@on_mesh(*MESHES)
@pytest.mark.parametrize("habit", ["freezes", "keeps its gradient", "scales its gradient", "loads the optimizer"])
def test_one_rank_that_treats_its_shard_of_a_weight_differently(mesh, habit):
    weight = sw.shard_tensor(nn.Parameter(torch.randn(6, 6)), mesh, ["x", None])
    other = sw.shard_tensor(nn.Parameter(torch.randn(6)), mesh, ["x"])
    optimizer = torch.optim.Adam([weight, other])
    with stopped("optimizer steps"):
        for step in range(16):
            mine = habit if side(mesh) and step == 1 else None
            weight.requires_grad_(mine != "freezes")
            nn.functional.linear(torch.randn(4, 6), weight, other).square().sum().backward()
            if mine == "scales its gradient":
                weight.grad.neg_()
            optimizer.step()
            if mine != "keeps its gradient":
                optimizer.zero_grad()
            if mine == "loads the optimizer":
                optimizer.state[weight]["exp_avg"].fill_(1)


@on_mesh(*MESHES)
def test_replicas_that_rounding_parts_are_joined_again(mesh):
    model = model_on(mesh)
    optimizer, bias = torch.optim.Adam(model.parameters(), 0.01), model[4].bias
    bias.register_hook(lambda gradient: gradient * (1 + 3e-7 * sw.rank()))
    for _ in range(8):
        train(model, optimizer, torch.randn(4, 6) * (1 + 1e-7 * side(mesh)))
    replicas = sw.from_local(bias.detach()[None], mesh, [["x", "y"][: mesh.ndim], None]).full()
    assert torch.equal(replicas[0], replicas[len(replicas) // 2])


@on_mesh(*MESHES)
def test_threads_get_right_answers_or_an_error(mesh):
    inputs = [sw.from_local(torch.full((2,), float(i)), mesh, ["x"], shape=(4,)) for i in range(2)]
    first = threading.Event()

    def total(index):
        # Each rank lets another thread go first.
        if index != side(mesh):
            first.wait()
            time.sleep(0.2)
        first.set()
        try:
            return inputs[index].sum().item()
        except RuntimeError as error:
            return str(error)

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(total, range(2)))
    assert all("let one thread run them all" in answer for answer in answers)


@on_mesh(*MESHES)
def test_what_ranks_may_do_differently(mesh):
    x, mine = rows_on(mesh), torch.randn(4, 6) + sw.rank()
    total = x.sum()
    if sw.rank() == 0:
        assert (total * 100).exp().log().float() != x.local().sum() and rows_on(mesh).float().shape == (4, 6)
        torch.ones(3, requires_grad=True).sum().backward()
    torch.manual_seed(sw.rank())
    filled = sw.shard_tensor(mine, mesh, ["x", None])
    filled.local().fill_(1)
    results = [
        x.view_as(mine).expand_as(mine).type_as(mine).to(mine),
        nn.functional.dropout(x, 0.5, training=False),
        sw.from_local(mine, mesh, [list(mesh.dim_names), None]),
        sw.local_map(lambda shard: shard * sw.rank(), [["x", None]], ["x", None])(x),
        torch.add(x, x, out=mine.clone()),
        torch.add(x, x, out=sw.shard_tensor(mine, mesh, ["x", None])),
        torch.addmm(mine[:, :4], x, x.t(), beta=0),
        sw.shard_tensor(mine, mesh, ["x", None]).zero_(),
        filled,
        x + torch.arange(24, dtype=torch.int32).add(sw.rank()).view(torch.float32).view(4, 6),  # as `empty` leaves it
        x + torch.ones(4, 6) * (1 + 1e-6 * sw.rank()),
        x * (1 + 1e-7 * sw.rank()),
        (x * float("nan")).nan_to_num(),
    ]
    assert all(result.sum().isfinite() for result in results)


@on_mesh((2, 2))
def test_sub_meshes_with_data_of_their_own(mesh):
    data = torch.full((4,), float(side(mesh)))
    totals = [(sw.ones((4,), part, ["y"]) * data).sum() for part in mesh]
    assert sum(sw.reshard(total, mesh, []) for total in totals).item() == 4


@on_mesh((2,))
def test_a_healthy_step_sends_nothing_more(mesh, monkeypatch):
    model = model_on(mesh, dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, torch.randn(4, 6))
    monkeypatch.setattr(store, "post", None)
    with Traffic() as traffic:
        for _ in range(9):
            train(model, optimizer, torch.randn(4, 6))
    assert traffic.kinds == ["all_reduce"] * 9


@on_mesh((2,))
def test_the_switch_turns_off_only_the_checks_of_values(mesh, monkeypatch):
    monkeypatch.setattr(lineage, "checks_values", False)
    x = sw.ones((2,), mesh, ["x"])
    assert (x * torch.full((2,), sw.rank()) * (1.0 + sw.rank())).sum().item() == 2
    with pytest.raises(agreement.Disagreement):
        x.max() if sw.rank() else x.sum()


@on_mesh((2,), (3,))
def test_agree(mesh):
    assert sw.agree(sw.rank() == 0) is True
    assert sw.agree({"names": list(range(500 + sw.rank()))}) == {"names": list(range(500))}
    for refused in (lambda: 0, [rows_on(mesh)]):
        with pytest.raises(TypeError, match="shardwise.agree cannot send"):
            sw.agree(refused)
    with stopped("shardwise.agree"):
        sw.barrier() if sw.rank() else sw.agree(1)


@on_cuda((2,))
@pytest.mark.parametrize("offset", [0, 1e-7, 1])
def test_on_a_gpu_the_verdict_is_in_before_a_value_is_read(mesh, offset):
    model, batch = model_on(mesh), torch.ones(2000, 6).t().contiguous().t() + offset * sw.rank()
    total = model(batch).sum()
    with pytest.raises(RuntimeError, match=f"{HERE}: linear.*{BATCH}") if offset == 1 else contextlib.nullcontext():
        assert total.item() == pytest.approx(0, abs=1e-2)


@on_cuda((2,), (2, 2))
def test_on_a_gpu_ranks_that_read_no_value_raise_at_one_step(mesh, monkeypatch):
    def slow_fetch(wanted):
        arrival = fetch(wanted)
        return lambda: (time.sleep(0.05 * sw.rank()), arrival())[1]

    fetch, model, steps = samples.fetch, model_on(mesh), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monkeypatch.setattr(samples, "fetch", slow_fetch)
    with stopped(BATCH):
        for steps in range(16):
            model(torch.ones(4, 6) + side(mesh) * (steps == 3)).square().mean().backward()
            optimizer.step()
    assert steps == 5


@on_cuda((2,))
def test_on_a_gpu_a_rank_that_has_forgotten_old_samples_stays_in_step(mesh):
    x = rows_on(mesh)
    with patched(lineage, "_BYTES_OF_A_GENERATION", 2**12):
        y = x * torch.ones(6)
        for _ in range(100 * sw.rank()):
            x * 2.0
    assert y.sum().item() == pytest.approx(x.sum().item())
    with stopped(BATCH):
        (x * torch.full((6,), float(sw.rank()))).sum().item()


@on_mesh((2, 2))
def test_histories_may_begin_in_any_order(mesh):
    site, groups = callsite.site_here(), [mesh.grid.ranks, mesh.select(y=mesh.coordinate[1]).grid.ranks]
    lineage.histories().clear()
    for ranks in groups[:: 1 if side(mesh) else -1]:
        lineage.record(ranks, 0, lineage.with_number(None, lineage.SETTING, f"of {len(ranks)}", len(ranks), site))
    assert sw.ones(4, mesh, ["x"]).sum().item() == 4


@pytest.mark.skipif(bool(torch.version.cuda) and not torch.cuda.is_available(), reason="no GPU, and no stand-in")
def test_on_a_gpu_a_verdict_that_nothing_waits_for_sets_the_exit_status(start):
    body = """
        start_mesh()
        batch = torch.full((4, 2), float(rank), device=sw.device())
        (x.to(sw.device()) * batch).sum().local()
    """
    job = start(body, **({} if torch.version.cuda else cuda_standin.environment()))
    assert job.finish() == 1 and "differs between ranks" in job.errors, job.errors


@on_cuda((2,))
def test_on_a_gpu_replicas_are_joined_with_few_kernels_and_no_wait(mesh):
    model = nn.Sequential(model_on(mesh), *(nn.LayerNorm(6) for _ in range(20)))
    optimizer, batch, bias = torch.optim.Adam(model.parameters(), 0.01), torch.randn(4, 6), model[1].bias

    def kernels():
        before = standin().launches()
        with standin().host_syncs() as syncs:
            model(batch).square().mean().backward()
            optimizer.step()
        assert not syncs
        return standin().launches() - before

    checked = min(kernels() for _ in range(3))
    with patched(lineage, "checks_values", False):
        assert checked <= kernels() + 10
    bias.register_hook(lambda gradient: gradient * (1 + 3e-7 * sw.rank()))
    for _ in range(8):
        train(model, optimizer, batch)
    assert torch.equal(*sw.from_local(bias.detach()[None], mesh, ["x", None]).full())


@on_mesh((2,), seconds=1800)
@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_planted_difference_gives_right_values_or_an_error(mesh, count):
    stops = 0
    for seed in range(count):
        stops += planted.check(mesh, seed, plants=True)
        lineage.histories().clear()
        assert not planted.check(mesh, seed, plants=False)
    print(f"{stops} of {count} were stopped")
    assert stops > count / 2
