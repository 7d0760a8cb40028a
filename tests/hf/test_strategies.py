"""`strategy=` of `hf.from_pretrained` and `hf.Trainer`, against one process."""

import pytest
import torch
import transformers

import shardwise as sw
from compare import assert_same
from hf_training import CLOSE, SAVING, assert_same_logs, assert_same_weights, trained, trainer_for, with_lora
from hub_models import publish
from ranks import on_cuda, on_mesh
from shardwise import hf

MLP = {"**.mlp.gate_proj": {"column": "tp"}, "**.mlp.up_proj": {"column": "tp"}, "**.mlp.down_proj": {"row": "tp"}}
STRATEGIES = {
    "zero 1 in micro-batches": {"mesh": {"dp": 2}, "zero": {"stage": 1}, "microbatches": 2},
    "zero 3": {"mesh": {"dp": 2}, "zero": {"stage": 3}, "recompute": ["model.layers.*"]},
    "tp": {"mesh": {"tp": 2}, "plan": MLP},
    "cp": {"mesh": {"cp": 2}},
    "a pipeline": {"mesh": {"pp": 2}},
    "a pipeline in micro-batches": {"mesh": {"pp": 2}, "microbatches": 3},
    "auto": "auto",
}
OPTIONS = {**SAVING, "num_train_epochs": 1, "eval_strategy": "epoch"}
pytestmark = pytest.mark.on_host


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base", use_kernels=False)


@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if "zero 1" in n else pytest.mark.slow) for n in STRATEGIES])
def test_the_trainer_follows_a_strategy_of_its_own_or_of_the_model(mesh, folder, name):
    publish(folder / "base", "llama")
    want = trained(stock := trainer_for(load(folder), folder, None, OPTIONS))
    ours = trainer_for(load(folder), folder, mesh, OPTIONS, strategy=STRATEGIES[name])
    assert_same_logs(trained(ours), want)
    assert_same_weights(ours.model, stock.model)
    assert ours.mesh == ours.job.mesh
    if "zero" in name:
        assert all(isinstance(state["exp_avg"], sw.DistTensor) for state in ours.optimizer.state.values())
    loaded = hf.from_pretrained(folder / "base", strategy=STRATEGIES[name])
    again = trainer_for(loaded, folder / "again", mesh, OPTIONS)
    assert again.job is hf.job_of(loaded)
    assert_same_logs(trained(again, folder / "run" / "checkpoint-1")[:-1], want[:-1])


@pytest.mark.slow
@on_mesh((2,), seconds=300)
def test_a_loop_of_ones_own_and_adapters_use_the_models_job(mesh, folder):
    _, batch = publish(folder / "base", "llama")
    model, reference = hf.from_pretrained(folder / "base", strategy="auto", batch=batch), load(folder).to(sw.device())
    (want := reference(**batch).loss).backward()
    assert_same(hf.job_of(model).step(lambda model, rows: model(**rows).loss, batch), want.detach(), **CLOSE)
    assert_same(model.lm_head.weight.grad, reference.lm_head.weight.grad, **CLOSE)
    want = trained(trainer_for(with_lora(load(folder)), folder, None, OPTIONS))
    for name in ("tp", "a pipeline"):
        tuned = with_lora(hf.from_pretrained(folder / "base", strategy=STRATEGIES[name]))
        assert_same_logs(trained(trainer_for(tuned, folder, mesh, OPTIONS)), want)


@on_mesh((2,))
def test_what_contradicts_a_strategy_is_refused(mesh, folder):
    publish(folder / "base", "llama")
    args, strategy = transformers.TrainingArguments(folder), STRATEGIES["zero 1 in micro-batches"]
    model = hf.from_pretrained(folder / "base", strategy=strategy)
    for attempt, message in [
        (lambda: hf.from_pretrained(folder / "base"), "needs a mesh or strategy="),
        (lambda: hf.from_pretrained(folder / "base", zero="x", strategy=strategy), "leave tp=, zero="),
        (lambda: hf.job_of(torch.nn.Linear(1, 1)), "has no job"),
        (lambda: hf.Trainer(load(folder), args), "needs mesh= or strategy="),
        (lambda: hf.Trainer(load(folder), args, strategy=strategy, dp="dp"), "leave dp= out"),
        (lambda: hf.Trainer(model, args, strategy=STRATEGIES["cp"]), "another strategy already"),
        (lambda: trainer_for(with_lora(model), folder, mesh).train(), "adapters' dropout"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@on_cuda((2,))
def test_offloaded_shards_stay_in_host_memory(mesh, folder):
    publish(folder / "base", "llama")
    options = {"max_steps": 2}
    want = trained(trainer_for(load(folder), folder, None, options))
    ours = trainer_for(sw.fully_shard(load(folder), mesh, "x", offload=True), folder, mesh, options)
    assert_same_logs(trained(ours), want)
    assert {weight.device.type for weight in ours.model.parameters()} == {"cpu"}
