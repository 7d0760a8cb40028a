"""`hf.Trainer` on a mesh against the stock Trainer in one process. Each rank runs the stock one for itself."""

import copy
import os
import shutil
from unittest import mock

import numpy
import peft
import pytest
import torch
import transformers

import shardwise as sw
from architectures import build
from compare import Traffic, assert_same
from hf_training import (
    CLOSE,
    OPTIONS,
    SAVING,
    arguments_for,
    assert_same_logs,
    assert_same_weights,
    metrics_of,
    rows,
    timeless,
    tiny,
    trained,
    trainer_for,
    with_lora,
)
from hub_models import publish
from ranks import on_mesh
from shardwise import hf

pytestmark = pytest.mark.on_host


@on_mesh((2, 2), seconds=300)
def test_losses_metrics_and_a_resumed_run_are_those_of_one_process(mesh, folder):
    options = {**SAVING, "eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    stock = trainer_for(tiny(), folder, options=options, compute_metrics=metrics_of)
    want = trained(stock)
    predicted = stock.predict(rows(5, 2))

    ours = trainer_for(tiny(mesh=mesh, zero="y"), folder, mesh, options, compute_metrics=metrics_of)
    assert_same_logs(trained(ours), want)
    assert want[0]["grad_norm"] > OPTIONS["max_grad_norm"]
    assert next(iter(ours.get_eval_dataloader()))["labels"].dist_attr.sharding_specs == ["y", None]
    got = ours.predict(rows(5, 2))
    numpy.testing.assert_allclose(got.predictions, predicted.predictions, **CLOSE)
    assert got.label_ids.tolist() == predicted.label_ids.tolist()
    assert timeless(got.metrics) == pytest.approx(timeless(predicted.metrics), rel=2e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "run" / "checkpoint-4")
    assert_same_weights(saved.to(sw.device()), stock.model)

    def resumed(on, source, **ways):
        trainer = trainer_for(tiny(mesh=on, **ways), folder / "again", on, options, compute_metrics=metrics_of)
        logs = trained(trainer, folder / source)
        for parameter, state in trainer.optimizer.state.items():
            assert getattr(state["exp_avg"], "placements", None) == getattr(parameter, "placements", None)
        return logs, trainer.model

    # From the middle of an epoch, on another mesh.
    logs, model = resumed(sw.init_mesh(dp=4), "run/checkpoint-1", tp=None, zero="dp")
    assert_same_logs(logs[:-1], want[:-1])
    assert_same_weights(model, stock.model)
    # From the end of one, in the stock Trainer's own files.
    assert_same_logs(resumed(mesh, "stock 0/checkpoint-2", tp="y")[0], resumed(None, "stock 0/checkpoint-2")[0])


@on_mesh((2,))
@pytest.mark.parametrize(
    "lora", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["dropout and a tied head", "adapters"]
)
def test_a_pipeline_trains_on_the_accumulated_batches_and_resumes(mesh, folder, lora):
    def made(on, **keywords):
        model = with_lora(build("llama")[0]) if lora else build("gpt2")[0]
        options = {**SAVING, "num_train_epochs": 1, "eval_strategy": "epoch"}
        return trainer_for(model, folder, on, options, compute_metrics=metrics_of, **keywords)

    want, ours = trained(stock := made(None)), made(mesh, pp="x")
    with mock.patch.object(ours.pipeline, "step", wraps=ours.pipeline.step) as step:
        assert_same_logs(trained(ours), want)
    assert [len(call.args[1]) for call in step.call_args_list] == [3, 1]
    assert_same_weights(ours.model, stock.model)
    assert_same_logs(trained(made(mesh, pp="x"), folder / "run" / "checkpoint-1")[:-1], want[:-1])


@on_mesh((2,))
def test_sequences_are_sharded_along_cp(mesh, folder):
    options = {"num_train_epochs": 1, "eval_strategy": "epoch"}
    want = trained(trainer_for(tiny("llama"), folder, None, options, compute_metrics=metrics_of))
    ours = trainer_for(tiny("llama"), folder, mesh, options, compute_metrics=metrics_of, cp="x")
    assert_same_logs(trained(ours), want)
    assert next(iter(ours.get_train_dataloader()))["labels"].placements == (sw.Shard(1),)
    with pytest.raises(ValueError, match="share a mesh dim"):
        trainer_for(tiny(), folder, mesh, dp="x", cp="x")


@pytest.mark.slow
@on_mesh((2, 2), seconds=300)
@pytest.mark.parametrize("dims", ["dp ep", "ep tp", "pp dp", "dp cp", "pp tp", "cp tp"])
def test_dims_are_known_by_their_names(mesh, folder, dims):
    mesh, options = sw.init_mesh(**dict.fromkeys(dims.split(), 2)), {"num_train_epochs": 1, "eval_strategy": "epoch"}
    cls, _ = publish(folder / "base", "mixtral")
    want = trained(trainer_for(cls.from_pretrained(folder / "base"), folder, None, options))
    ours = trainer_for(hf.from_pretrained(folder / "base", mesh), folder, mesh, options)
    assert_same_logs(trained(ours), want)
    assert ours.accelerator.dp == tuple(name for name in dims.split() if name in ("dp", "ep"))
    assert (ours.pipeline is not None) == ("pp" in dims)


@pytest.mark.slow
@on_mesh((2,), seconds=400)
@pytest.mark.parametrize("way", ["tp", "dp", "zero", "pp"])
def test_torch_compile_gives_the_same_logs_and_checkpoints(mesh, folder, way):
    same_lengths, counted = (
        [{"input_ids": row["input_ids"][:3]} for row in rows(9)],
        torch._dynamo.utils.counters["stats"],
    )
    options = {**SAVING, "max_steps": 2, "gradient_accumulation_steps": 2 if way == "pp" else 1}
    want = trained(stock := trainer_for(tiny("llama", layers=2), folder, None, options, train_dataset=same_lengths))
    torch.compiler.reset()
    counted.clear()
    model = tiny("llama", mesh, tp="x" if way == "tp" else None, zero="x" if way == "zero" else None, layers=2)
    with mock.patch.dict(os.environ):
        options |= {"torch_compile": True, "torch_compile_backend": "aot_eager"}
        ours = trainer_for(model, folder, mesh, options, train_dataset=same_lengths, pp="x" if way == "pp" else None)
        assert_same_logs(trained(ours), want)
    assert counted["calls_captured"] > 50
    hf.save_pretrained(ours.model_wrapped, folder / "compiled")
    for saved in (folder / "compiled", folder / "run" / "checkpoint-2"):
        assert_same_weights(type(model).from_pretrained(saved).to(sw.device()), stock.model)


class Noisy(torch.utils.data.Dataset):
    """It draws from the generator that dropout uses too."""

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return {"input_ids": torch.randint(3, 96, (3 + index,), device="cpu").tolist()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(7))


def squared_loss(outputs, labels, num_items_in_batch):
    return outputs.logits.square().mean(-1).mul(labels != -100).sum() / num_items_in_batch


RECOMPUTING = next(
    n for n in ("activation_checkpointing", "gradient_checkpointing") if hasattr(transformers.TrainingArguments, n)
)
VARIANTS = {
    "a dataset that draws": ({"data_seed": 3, "neftune_noise_alpha": 5}, {"train_dataset": Noisy()}),
    "a stream": ({"max_steps": 2}, {"train_dataset": Stream(), "eval_dataset": Stream()}),
    "smoothing": ({"label_smoothing_factor": 0.1, "train_sampling_strategy": "group_by_length", "optim": "sgd"}, {}),
    "own loss": ({RECOMPUTING: True, "optim": "adafactor"}, {"compute_loss_func": squared_loss}),
}


@on_mesh((2,))
@pytest.mark.parametrize(("variant", "tp"), list(zip(VARIANTS, [None, None, "x", "x"])))
def test_other_options_give_one_processs_logs(mesh, folder, variant, tp):
    options, keywords = VARIANTS[variant]
    options = {"num_train_epochs": 1, "eval_strategy": "epoch", **options}
    want = trained(trainer_for(tiny(), folder, None, options, **keywords))
    assert_same_logs(trained(trainer_for(tiny(mesh=mesh, tp=tp), folder, mesh, options, **keywords)), want)


@on_mesh((2,))
def test_zero_2_where_accelerate_sees_many_processes(mesh, folder, monkeypatch):
    """On the CPU it does so with `use_cpu`, and on GPUs always."""
    options = {**SAVING, "use_cpu": sw.device().type == "cpu", "eval_strategy": "epoch"}
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(on, resume=None):
        model = tiny()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-5)
        optimizer = optimizer if on is None else sw.shard_optimizer(optimizer, on, "x", stage=2)
        return trained(trainer_for(model, folder, on, options, optimizers=(optimizer, None)), resume)

    want = run(None)
    with mock.patch.dict(os.environ):
        assert arguments_for(None, folder, options).world_size == 2
        assert_same_logs(run(mesh), want)
        assert_same_logs(run(mesh, folder / "run" / "checkpoint-3")[:-1], want[:-1])


@on_mesh((2,))
def test_gradients_travel_once_for_all_micro_batches(mesh, folder):
    def bytes_sent(steps):
        options = {"gradient_accumulation_steps": steps, "max_steps": 1}
        trainer, sizes = trainer_for(tiny("llama"), folder, mesh, options), []
        with Traffic() as traffic:
            traffic.collective = lambda event, run: (sizes.append(event.nbytes), run())[1]
            trainer.train()
        return sum(sizes)

    assert bytes_sent(1) > 100_000
    assert bytes_sent(3) < 1.1 * bytes_sent(1)


@on_mesh((2,))
@pytest.mark.parametrize("lora", [False, True], ids=["only the model", "adapters"])
def test_the_best_model_is_kept_and_loaded(mesh, folder, lora):
    options = {
        **SAVING,
        "eval_strategy": "steps",
        "save_total_limit": 1,
        "save_only_model": not lora,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
    }

    def run(on):
        # Only the first rank's metrics count.
        scores = iter([1, 3, 2, 0] if on is None or sw.rank() == 0 else [0, 0, 0, 9])
        model = tiny("llama", on)
        model = with_lora(model) if lora else model
        trainer = trainer_for(model, folder, on, options, compute_metrics=lambda _: {"score": next(scores)})
        return trained(trainer), trainer.model

    (want, reference), (got, model) = run(None), run(mesh)
    sw.parallelize(reference, mesh, {})  # transformers writes, and so reloads, weights on the first rank only
    assert_same_logs(got, want)
    assert_same_weights(model, reference)
    assert os.listdir(folder / "run") == ["checkpoint-2"]
    best = folder / "run" / "checkpoint-2"
    saved = peft.PeftModel.from_pretrained(tiny("llama"), best) if lora else type(model).from_pretrained(best)
    assert_same_weights(saved.to(sw.device()), reference)


@on_mesh((2,))
def test_adapters_resume_from_the_latest_checkpoint_that_was_finished(mesh, folder):
    first = trainer_for(with_lora(tiny("llama", mesh)), folder, mesh, SAVING)
    want = trained(first)
    if sw.rank() == 0:
        (folder / "run" / "checkpoint-4" / "trainer_state.json").unlink()
        shutil.rmtree(folder / "run" / "checkpoint-4" / "model_and_optimizer")
    again = trainer_for(with_lora(tiny("llama", mesh, tp=None, zero="x")), folder, mesh, SAVING)
    with pytest.raises(ValueError, match="has no trainer_state.json"):
        again.train(folder / "run" / "checkpoint-4")
    assert_same_logs(trained(again, True)[:-1], want[:-1])
    assert_same(sw.full_state_dict(again.model), sw.full_state_dict(first.model), **CLOSE)


@on_mesh((2,), seconds=60)
@pytest.mark.parametrize("event", ["on_step_end", "on_log"])
def test_one_rank_logs_and_any_rank_can_stop_the_run(mesh, folder, capsys, event):
    def stop(args, state, control, **_):
        if sw.rank() == 1 and state.global_step == 2:
            control.should_training_stop = True
            control.should_save = event == "on_step_end"

    callback = transformers.TrainerCallback()
    setattr(callback, event, stop)
    trainer = trainer_for(tiny(mesh=mesh), folder, mesh, callbacks=[callback])
    assert trainer.train().global_step == 2
    assert capsys.readouterr().out.count("'grad_norm'") == (2 if sw.rank() == 0 else 0)
    assert os.listdir(folder / "run") == ["checkpoint-2"] * (event == "on_step_end")


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 1))

    def forward(self, x, labels):
        y = self.layers(x)[:, 0]
        return {"loss": (y - labels).square().mean(), "y": y}


@on_mesh((2,))
def test_a_plain_module_from_model_init_with_metrics_by_batch(mesh, folder):
    data = [{"x": x, "labels": x.sum()} for x in torch.randn(11, 4, device="cpu")]

    def run(on):
        seen = []

        def metrics(prediction, compute_result):
            seen.extend(prediction.predictions.tolist())
            return {"mean": numpy.mean(seen), "rows": len(seen)} if compute_result else None

        keywords = {"train_dataset": data, "eval_dataset": data[:5], "data_collator": None, "compute_metrics": metrics}
        keywords["model_init"] = lambda: Regression() if on is None else sw.fully_shard(Regression(), on, "x")
        options = {"batch_eval_metrics": True, "eval_strategy": "epoch", "optim": "sgd"}
        trainer = trainer_for(None, folder, on, options, **keywords)
        return trained(trainer), trainer

    (want, stock), (got, ours) = run(None), run(mesh)
    assert_same_logs(got, want)
    ours.save_model()
    assert_same_weights(sw.load({"model": Regression().to(sw.device())}, folder / "run")["model"], stock.model)


@on_mesh((2,))
def test_it_combines_with_the_trainer_that_generates(mesh, folder):
    class Both(hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    options = {"predict_with_generate": True, "generation_max_length": 5, "generation_num_beams": 2}
    want = trainer_for(tiny("t5"), folder, None, options, transformers.Seq2SeqTrainer).predict(rows(5))
    got = trainer_for(tiny("t5", mesh, tp=None, zero="x"), folder, mesh, options, Both).predict(rows(5))
    assert got.predictions.tolist() == want.predictions.tolist()
    assert got.metrics["test_loss"] == pytest.approx(want.metrics["test_loss"], rel=1e-4)


@on_mesh((2,), seconds=60)
def test_what_cannot_work_is_refused_on_every_rank(mesh, folder):
    model, args = tiny(), transformers.TrainingArguments(folder)
    for name, value in {"fsdp": True, "deepspeed": "z.json", "auto_find_batch_size": True, "optim": "lomo"}.items():
        changed = copy.copy(args)
        setattr(changed, name, value)
        with pytest.raises(ValueError, match=f"cannot use .*{name}"):
            hf.Trainer(model, changed, mesh=mesh)
    with pytest.raises(ValueError, match="needs all 2 ranks"):
        hf.Trainer(model, args, mesh=mesh[0])
    with pytest.raises(ValueError, match="no dim 'rows'"):
        hf.Trainer(model, args, mesh=mesh, dp="rows")
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trainer_for(model, folder, mesh).train(True)
    for dp in ("x", ()):
        with pytest.raises(RuntimeError, match="different batches"):
            trainer_for(model, folder, mesh, train_dataset=rows(11, sw.rank()), dp=dp).train()
