"""`dry_run` against real runs of the same code, and on its own."""

import contextlib
import dataclasses
import gc
import math
import os
import pathlib
import re
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import architectures
import cuda_standin
import shardwise as sw
from ranks import on_mesh

ROOT = pathlib.Path(__file__).parents[2]
TENSOR_PARALLEL = {
    "model.embed_tokens": {"vocab": "tp"},
    **{f"**.{name}_proj": {"column": "tp", "unit": 16} for name in ("q", "k", "v", "gate", "up")},
    **{f"**.{name}_proj": {"row": "tp", "unit": 16} for name in ("o", "down")},
    "lm_head": {"column": "tp"},
}
SEQUENCE_PARALLEL = TENSOR_PARALLEL | {"model.embed_tokens": {"vocab": "tp", "outputs": ["dp", "tp", None]}}
MLP_PLAN = {"0": {"column": "tp"}, "2": {"row": "tp"}}


def llama_step(way, tokens):
    """`way` lists what the step uses. It builds everything, and so serves a real run and a dry one."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=301, num_hidden_layers=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config).to(sw.device()).train()
    mesh = sw.init_mesh(**{"pp" if "pp" in way else "tp": 2, "dp": 2})
    if "checkpoint" in way:
        model.gradient_checkpointing_enable()
    sw.parallelize(model, mesh, TENSOR_PARALLEL if "tp" in way else SEQUENCE_PARALLEL if "sp" in way else {})
    if "zero3" in way:
        sw.fully_shard(model, mesh, "dp", compute_dtype=torch.bfloat16 if "bf16" in way else None)
    pipeline = sw.Pipeline(model, mesh, "pp") if "pp" in way else None
    optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in way or None)
    for stage in (1, 2):
        if f"zero{stage}" in way:
            sw.shard_optimizer(optimizer, mesh, "dp", stage=stage)
    scaler = torch.amp.GradScaler(sw.device().type, enabled="scaler" in way)
    ids = sw.shard_tensor(torch.randint(301, (4, tokens)), mesh, ["dp" if "dp" in way else None, None])

    def loss_of(model, ids):
        with torch.autocast(sw.device().type, torch.bfloat16, enabled="autocast" in way):
            return model(ids, labels=ids).loss

    def step():
        if "accumulate" in way:
            with sw.no_sync():
                loss_of(model, ids).backward()
        if pipeline is None:
            scaler.scale(loss_of(model, ids)).backward()
        else:
            pipeline.step(loss_of, [ids] * 3)
        if "clip" in way:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


class LiveMemory(TorchDispatchMode):
    """The bytes of the real storages that ops have returned and that are still alive."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [t.untyped_storage() for t in tree_leaves(result) if type(t) is torch.Tensor and not t.is_meta]
        if new := {storage: storage.nbytes() for storage in made if storage not in self.sizes}:
            self.sizes.update(new)
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def timeless(trace):
    """Without the few pickled bytes in which a pipeline's ranks tell each other how a step ended."""
    kept = [r for r in trace.records if (r.op, r.kind, r.before) != ("Pipeline.step", "all_gather", "")]
    return [dataclasses.replace(record, seconds=0.0) for record in kept]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@on_mesh((2, 2))
@pytest.mark.parametrize(
    ("way", "tokens"),
    [
        ("tp", 64),
        ("dp", 4),
        ("tp dp zero1", 4),
        ("tp dp zero2 clip", 4),
        ("tp dp zero3 clip", 64),
        ("pp dp", 64),
        *(slow(f"dp zero{stage}", 128) for stage in "123"),
        slow("tp dp zero3 bf16 checkpoint", 32),
        slow("tp dp autocast checkpoint scaler", 16),
        slow("tp dp accumulate fused", 32),
        slow("sp dp", 64),
        slow("pp dp zero3", 64),
    ],
)
def test_collectives_and_peak_memory_are_those_of_a_real_run(mesh, way, tokens):
    def two_steps(step):
        for _ in range(2):
            step()

    with LiveMemory() as memory:
        step = llama_step(way.split(), tokens)
        gc.collect()
        memory.peak = 0
        with sw.trace() as real:
            two_steps(step)
    with sw.dry_run(ranks=4, rank=sw.rank()) as report:
        two_steps(llama_step(way.split(), tokens))
    assert real.records and timeless(report.trace) == timeless(real)
    assert "2 optimizer steps" in str(report)
    if cuda_standin.is_loaded() and tokens > 4:
        pytest.skip("the stand-in's attention keeps all scores, and a dry run counts a GPU's fused kernel")
    assert report.peak_bytes == pytest.approx(memory.peak, rel=0.1)


@pytest.mark.slow
@on_mesh((2,))
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_other_architectures_have_the_collectives_of_a_real_run(mesh, name):
    model, batch = architectures.build(name)
    plan = sw.auto_plan(model, mesh, "x", lambda model: model(**batch).loss)
    traces = []
    for context in (contextlib.nullcontext(), sw.dry_run(ranks=2, rank=sw.rank())):
        with context:
            model = sw.parallelize(architectures.build(name)[0], sw.init_mesh(x=2), plan)
            with sw.trace() as trace:
                model(**batch).loss.backward()
        traces.append(timeless(trace))
    assert traces[0] and traces[0] == traces[1]


@on_mesh((2,))
def test_one_rank_of_a_job_may_make_a_dry_run_and_the_job_goes_on(mesh):
    whole = torch.randn(4, 6)
    cut = sw.shard_tensor(whole, mesh, ["x", None])
    torch.testing.assert_close((cut.T @ cut).full(), whole.T @ whole)
    state = torch.get_rng_state()
    with sw.trace() as trace:
        if sw.rank() == 0:
            with sw.dry_run(ranks=2, rank=1):
                other = sw.shard_tensor(torch.randn(4, 6), sw.init_mesh(x=2), ["x", None])
                (other.T @ other).full()
    assert not trace.records and torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close((cut.T @ cut).full(), whole.T @ whole)


def mlp():
    return nn.Sequential(nn.Linear(64, 256, bias=False), nn.ReLU(), nn.Linear(256, 64, bias=False))


def mlp_step(model=None):
    """Along `tp` of 4, a rank has 2 * 64 * 64 weights. It has 8 rows of the batch."""
    mesh = sw.init_mesh(dp=-1, tp=4)
    model = sw.parallelize(mlp() if model is None else model, mesh, MLP_PLAN)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = sw.shard_tensor(torch.randn(8 * mesh.size("dp"), 64), mesh, ["dp", None])
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss


WEIGHT_BYTES, OUTPUT_BYTES = 2 * 64 * 64 * 4, 8 * 64 * 4


@pytest.fixture(scope="module")
def report():
    with torch.device("meta"):
        model = mlp()
    with sw.dry_run(ranks=512) as found:
        mlp_step(model)
    return found


def test_memory_traffic_and_work_are_what_arithmetic_gives(report):
    assert report.memory["parameters"] == report.memory["gradients"] == WEIGHT_BYTES
    assert report.memory["optimizer state"] == 2 * WEIGHT_BYTES + 2 * 4
    assert report.peak_bytes == sum(report.memory.values())
    assert report.traffic["tp"] == (1, OUTPUT_BYTES, OUTPUT_BYTES * 2 * 3 / 4)
    assert report.traffic["dp"][:2] == (2, WEIGHT_BYTES + 4)
    assert set(report.traffic) == {"dp", "tp"}
    with FlopCounterMode(display=False) as whole:
        mlp()(torch.randn(8, 64)).sum().backward()
    assert report.flops == whole.get_total_flops() / 4
    assert "rank 0 of 512" in str(report) and "all_reduce" in report._repr_html_()


def test_a_model_that_is_built_inside_needs_no_meta(report):
    with sw.dry_run(ranks=512) as inside:
        mlp_step()
    assert (inside.memory, inside.traffic) == (report.memory, report.traffic)


def test_the_estimate_follows_from_the_given_figures(report):
    estimate = report.estimate({"dp": 1e6, "tp": 1e7}, latency=0.5, flops=1e6)
    dp, tp, compute = report.traffic["dp"].sent_bytes / 1e6 + 1, OUTPUT_BYTES * 1.5 / 1e7 + 0.5, report.flops / 1e6
    assert estimate.communication == pytest.approx({"dp": dp, "tp": tp})
    assert (estimate.overlapped, estimate.serial) == pytest.approx((max(dp, compute), dp + tp + compute))
    assert report.estimate(1e6).compute is None and "not counted" in str(report.estimate(1e6))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bandwidth": {"dp": 1e9}}, r"one for each of \['dp', 'tp'\]"),
        ({"bandwidth": {"dp": 1e9, "tp": 0}}, r"bandwidth\['tp'\] is 0"),
        ({"bandwidth": "50 GB/s"}, "bytes a second"),
        ({"bandwidth": math.nan}, "bandwidth is nan"),
        ({"bandwidth": 1e9, "latency": -1}, "latency is -1"),
        ({"bandwidth": 1e9, "flops": 0}, "flops is 0"),
    ],
)
def test_bad_figures_are_refused(report, arguments, message):
    with pytest.raises(ValueError, match=message):
        report.estimate(**arguments)


@pytest.mark.parametrize(("ranks", "rank"), [(0, 0), (2.0, 0), ("8", 0), (True, 0), (4, 4), (4, -1)])
def test_bad_ranks_are_refused(ranks, rank):
    with pytest.raises(ValueError, match="ranks is|rank is"):
        sw.dry_run(ranks=ranks, rank=rank)


def test_one_step_foresees_the_peak_of_later_ones():
    reports = []
    for steps in (1, 3):
        with sw.dry_run(ranks=4) as report:
            step = llama_step(["tp", "dp"], 64)
            for _ in range(steps):
                step()
        reports.append(report)
    assert reports[0].peak_bytes < reports[0].later_peak_bytes == pytest.approx(reports[1].peak_bytes, rel=0.01)


def test_a_block_without_a_step_counts_whole():
    with sw.dry_run(ranks=4) as report:
        mesh = sw.init_mesh(tp=4)
        model = sw.parallelize(mlp(), mesh, MLP_PLAN)
        sw.shard_tensor(torch.empty(8, 8, device="meta"), mesh, ["tp", None]).full()
    assert report.memory["parameters"] == WEIGHT_BYTES == 4 * sum(p.local().numel() for p in model.parameters())
    assert [record.nbytes for record in report.trace.records if record.op == "full"] == [8 * 8 * 4]


def test_a_step_needs_no_module_and_no_meta():
    with sw.dry_run(ranks=4) as report:
        mesh = sw.init_mesh(tp=4)
        weight = sw.shard_tensor(torch.randn(8, 8), mesh, [None, "tp"]).requires_grad_()
        weight.softmax(0).cumsum(1).square().sum().backward()
        assert math.isnan(weight.grad.sum().item())
    assert {record.is_backward for record in report.trace.records} == {False, True}


def test_what_depends_on_weights_or_other_ranks_reads_as_nan():
    with sw.dry_run(ranks=4):
        loss = mlp_step()
        cut = sw.shard_tensor(torch.ones(8), sw.init_mesh(dp=4), ["dp"])
        own = torch.ones(2)
        dist.all_reduce(own)
        assert all(map(math.isnan, [loss.item(), cut.sum().item(), *cut.tolist(), *own.tolist()]))
        assert f"{loss:.2f}" == "nan" and torch.ones(3).sum().item() == 3


def test_a_branch_on_an_unknown_value_names_its_line_and_leaves_the_process_as_it_was():
    before = dist.is_initialized(), sw.world_size(), dict(os.environ)
    with pytest.raises(RuntimeError, match=r"test_dry_run.py:\d+: a condition"), sw.dry_run(ranks=4) as report:
        bool(mlp_step() > 0)
    assert (dist.is_initialized(), sw.world_size(), dict(os.environ)) == before
    assert not mlp()[0].weight.is_meta
    with pytest.raises(RuntimeError, match="has not finished"):
        _ = report.peak_bytes


def test_real_weights_are_refused_and_stay_as_they_are():
    model = mlp()
    weights = [parameter.detach().clone() for parameter in model.parameters()]
    with pytest.raises(ValueError, match="real parameter"), sw.dry_run(ranks=4):
        mlp_step(model)
    assert all(type(now) is nn.Parameter and torch.equal(now, was) for now, was in zip(model.parameters(), weights))


def test_waiting_for_another_mesh_is_an_error_and_no_hang():
    with pytest.raises(RuntimeError, match="a dry run has none"), sw.dry_run(ranks=2, rank=1):
        sw.shard_tensor(torch.ones(4), sw.init_mesh(pp=2)[0], [None]).nonzero()


def test_materialize_allocates_nothing_and_loading_is_refused(tmp_path):
    with sw.dry_run(ranks=4):
        model = sw.materialize(mlp())
        with pytest.raises(RuntimeError, match="reads weights"):
            sw.load({"model": model}, tmp_path)
    assert model[0].weight.is_meta


@pytest.mark.slow
def test_a_llama_of_70b_on_512_ranks_takes_under_a_minute_and_2_gb_and_gives_the_row_of_the_manual():
    command = [sys.executable, ROOT / "scripts" / "dry_run_page.py", "512"]
    row, cost = subprocess.run(command, check=True, capture_output=True, text=True, timeout=900).stdout.splitlines()
    _, cpu_seconds, gigabytes = map(float, re.findall(r"\d+\.\d+", cost))
    assert cpu_seconds < 60 and gigabytes < 2
    assert "70B" in row and row in (ROOT / "docs" / "dry-run.md").read_text(encoding="utf-8")


def test_dry_runs_do_not_nest():
    with sw.dry_run(ranks=4), pytest.raises(RuntimeError, match="in progress"), sw.dry_run(ranks=2):
        pass


@pytest.mark.parametrize("stage", [1, 3])
def test_offloaded_memory_is_counted_apart(stage):
    reports = []
    for offload in (False, True):
        with sw.dry_run(ranks=4) as report:
            strategy = {"mesh": {"dp": 4}, "zero": {"stage": stage, "offload": offload}}
            job = sw.distribute(mlp(), strategy, optimizer=torch.optim.AdamW)
            for _ in range(2):
                job.step(lambda model, x: model(x).sum(), torch.ones(4, 64))
                job.optimizer.step()
        reports.append(report)
    kept, offloaded = reports
    assert kept.host_bytes == 0 and kept.memory["optimizer state"] >= 2 * WEIGHT_BYTES
    # A share each of the weights, their gradients and two moments, and the step's temporaries.
    assert offloaded.memory["optimizer state"] < 100 and 4 <= offloaded.host_bytes / WEIGHT_BYTES < 7
    assert offloaded.seconds({})["offload"] > 0 == kept.seconds({})["offload"] and "on the host" in str(offloaded)


def test_exact_draws_that_need_the_full_tensor_are_priced():
    reports = {}
    for mode in ("exact", "fast"):
        with sw.dry_run(ranks=64) as reports[mode], sw.random_mode(mode):
            torch.randn_like(sw.shard_tensor(torch.empty(256, 640, device="meta"), sw.init_mesh(tp=64), [None, "tp"]))
    assert reports["exact"].draws >= 256 * 640 and reports["fast"].draws == pytest.approx(256 * 10, abs=2)
    assert reports["exact"].seconds({"draws": 256 * 640})["random draws"] == pytest.approx(1, rel=0.01)
    assert "random numbers" in str(reports["exact"])


def test_integers_may_arrive_where_none_leave():
    with sw.dry_run(ranks=2):
        ids = sw.shard_tensor(torch.ones(1, 8, dtype=torch.long), sw.init_mesh(cp=2), [None, "cp"])
        assert nn.functional.pad(ids, (0, 1))[:, 1:].contiguous().view(-1).shape == (8,)
