"""TRL's trainers under `hf.Trainer`, against one process. Each rank runs that one for itself."""

import os
import random
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

import shardwise as sw
from compare import Traffic, assert_same
from hub_models import on_first_rank
from ranks import on_mesh
from shardwise import hf

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{index}" for index in range(61))]
COLUMNS = {"SFT": ["prompt", "completion"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}
WAYS = {"data": {}, "tp": {"tp": "x"}, "zero": {"zero": "x"}}
slow = pytest.mark.slow
pytestmark = pytest.mark.on_host


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *args, **kwargs: None)


def published(folder, vocabulary=64, layers=1):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, **sizes, pad_token_id=0, eos_token_id=1, initializer_range=0.2
    )
    model = transformers.LlamaForCausalLM(config)
    on_first_rank(lambda: model.save_pretrained(folder / "base"))
    return str(folder / "base")


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def dataset(kind, count):
    draws = random.Random(count)
    texts = (
        [" ".join(draws.choices(WORDS[3:], k=draws.randint(3, 9))) + " " for _ in COLUMNS[kind]] for _ in range(count)
    )
    return datasets.Dataset.from_list([dict(zip(COLUMNS[kind], row)) for row in texts])


def noisy_rank(completions, log_metric, **_):
    """It draws, and looks at the whole batch."""
    noisy_rank.samples += len(completions)
    log_metric("longest", max(map(len, completions)))
    return [sorted(completions).index(text) + random.random() + torch.rand(()).item() for text in completions]


def trainer_for(kind, model, folder, mesh=None, lora=False, options=(), **keywords):
    """Without a mesh, the stock one of a process that has no launcher."""
    options = {
        "per_device_train_batch_size": 6,
        "per_device_eval_batch_size": 4,
        "max_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": sw.device().type == "cpu",  # with which accelerate sees all ranks, as it does on GPUs
        **({"num_generations": 2, "max_completion_length": 4, "beta": 0.1} if kind == "GRPO" else {}),
        **dict(options),
    }
    keywords = {"train_dataset": dataset(kind, 13), "eval_dataset": dataset(kind, 5), **keywords}
    keywords |= {"reward_funcs": keywords.get("reward_funcs", noisy_rank)} if kind == "GRPO" else {}
    if lora:
        keywords["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    stock, config = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")
    noisy_rank.samples = 0
    with mock.patch.dict(os.environ, {} if mesh else {"LOCAL_RANK": "-1", "WORLD_SIZE": "1"}):
        if mesh is None:
            args = config(folder / f"stock {sw.rank()}", **options)
            args._n_gpu = min(1, args.n_gpu)
            return stock(model, args=args, processing_class=tokenizer(), **keywords)
        both = type("Both", (hf.Trainer, stock), {})
        return both(model, args=config(folder / "run", **options), processing_class=tokenizer(), mesh=mesh, **keywords)


def logs_of(trainer, resume=None):
    trainer.train(resume)
    trainer.evaluate()
    logs = trainer.state.log_history
    return [{key: value for key, value in log.items() if "time" not in key and "second" not in key} for log in logs]


def assert_same_logs(got, want):
    assert len(got) == len(want) > 1
    for mine, theirs in zip(got, want):
        assert mine == pytest.approx(theirs, rel=1e-3, abs=2e-5)


def compared(kind, mesh, folder, way, **arguments):
    name = published(folder)
    stock = trainer_for(kind, name, folder, **arguments)
    want = logs_of(stock)
    assert want[0]["grad_norm"] > 0
    samples = noisy_rank.samples
    ours = trainer_for(kind, hf.from_pretrained(name, mesh, **way), folder, mesh, **arguments)
    assert_same_logs(logs_of(ours), want)
    assert noisy_rank.samples == (samples if sw.rank() == 0 else 0)
    return ours, stock


IN_CI = {("SFT", "tp", True), ("DPO", "zero", False), ("GRPO", "data", True)}
CASES = [(kind, way, lora) for kind in COLUMNS for way in WAYS for lora in (False, True)]


@on_mesh((2,))
@pytest.mark.parametrize(("kind", "way", "lora"), [pytest.param(*c, marks=() if c in IN_CI else slow) for c in CASES])
def test_losses_and_rewards_are_those_of_one_process(mesh, folder, kind, way, lora):
    ours, _ = compared(kind, mesh, folder, WAYS[way], lora=lora)
    if kind != "SFT" and not lora:
        for frozen, trained in zip(ours.ref_model.parameters(), ours.model.parameters(), strict=True):
            assert getattr(frozen, "placements", None) == getattr(trained, "placements", None)


VARIANTS = {
    "precomputed": ("DPO", False, {"precompute_ref_log_probs": True}),
    "precomputed with adapters": ("DPO", True, {"precompute_ref_log_probs": True}),
    "a reference that follows": ("DPO", False, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "other losses": ("DPO", False, {"loss_type": ["ipo", "sft"], "use_weighting": True, "ld_alpha": 0.5}),
    "packed": ("SFT", False, {"packing": True, "max_length": 24, "gradient_accumulation_steps": 2}),
    "one generation for two steps": ("GRPO", False, {"generation_batch_size": 12, "top_entropy_quantile": 0.5}),
    "a generation of one step": ("GRPO", False, {"generation_batch_size": 6, "num_iterations": 2}),
}


@slow
@on_mesh((2,))
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_options_under_zero(mesh, folder, variant):
    kind, lora, options = VARIANTS[variant]
    compared(kind, mesh, folder, WAYS["zero"], lora=lora, options=options)


@slow
@on_mesh((2, 2), seconds=300)
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_model_by_name_is_sharded_and_resumes(mesh, folder, kind):
    mesh, name, options = sw.init_mesh(dp=2, tp=2), published(folder), {"save_strategy": "steps", "save_steps": 1}
    want = logs_of(stock := trainer_for(kind, name, folder, lora=True, options=options))
    ours = trainer_for(kind, name, folder, mesh, True, options)
    assert_same_logs(logs_of(ours), want)
    up = ours.model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    assert up.local().numel() == up.numel() // 4
    base = transformers.AutoModelForCausalLM.from_pretrained(name).to(sw.device())
    saved = peft.PeftModel.from_pretrained(base, folder / "run" / "checkpoint-2")
    assert_same(saved.state_dict(), stock.model.state_dict(), rtol=1e-3, atol=1e-4)
    want = logs_of(trainer_for(kind, name, folder, None, True, options), folder / "stock 0" / "checkpoint-1")
    assert_same_logs(
        logs_of(trainer_for(kind, name, folder, mesh, True, options), folder / "run" / "checkpoint-1"), want
    )


@slow
@on_mesh((2,), seconds=300)
@pytest.mark.parametrize("division", [{"strategy": "auto"}, {"pp": "x"}, {"cp": "x"}], ids=str)
@pytest.mark.parametrize("kind", COLUMNS)
def test_other_ways_to_divide_the_work(mesh, folder, kind, division):
    name, options = published(folder, layers=2), {"gradient_accumulation_steps": 2, "max_steps": 1}
    want = logs_of(trainer_for(kind, name, folder, options=options))
    assert_same_logs(logs_of(trainer_for(kind, name, folder, mesh, options=options, **division)), want)


@slow
@on_mesh((2,))
def test_models_that_are_given_whole_are_sharded_too(mesh, folder):
    name = published(folder)

    def logs(kind, on):
        torch.manual_seed(0)
        judge = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
        reference = transformers.AutoModelForCausalLM.from_pretrained(name)
        given = {"reward_funcs": [judge, noisy_rank], "reward_processing_classes": [tokenizer(), None]}
        model = name if on is None else hf.from_pretrained(name, on, tp="x")
        trainer = trainer_for(kind, model, folder, on, **(given if kind == "GRPO" else {"ref_model": reference}))
        other = judge if kind == "GRPO" else reference
        assert isinstance(other.model.layers[0].mlp.up_proj.weight, sw.DistTensor) == (on is not None)
        return logs_of(trainer)

    for kind in ("DPO", "GRPO"):
        want = logs(kind, None)
        assert_same_logs(logs(kind, mesh), want)


@on_mesh((2,))
@pytest.mark.parametrize("kind", ["SFT", pytest.param("DPO", marks=slow), pytest.param("GRPO", marks=slow)])
def test_data_parallel_training_shards_the_rows_and_never_gathers_the_logits(mesh, folder, kind):
    model, rows, gathered = hf.from_pretrained(published(folder, 4096), mesh), [], []
    model.model.norm.register_forward_hook(lambda _, inputs, output: rows.append(len(output.local()) / len(output)))
    trainer = trainer_for(kind, model, folder, mesh, options={"max_steps": 1})
    with Traffic() as traffic:
        traffic.collective = lambda event, run: (gathered.append(event.nbytes * ("gather" in event.kind)), run())[1]
        trainer.train()
    assert set(rows) == {0.5}
    assert max(gathered) <= 6 * 4096 * 4  # the scores from which one token is drawn for each row


@on_mesh((2,))
def test_a_reward_that_fails_or_vllm_raises_on_every_rank(mesh, folder):
    name = published(folder)
    with pytest.raises(ZeroDivisionError):
        trainer_for("GRPO", name, folder, mesh, reward_funcs=lambda **_: 1 / 0).train()
    with pytest.raises(ValueError, match="cannot use the argument use_vllm"):
        trainer_for("GRPO", name, folder, mesh, options={"use_vllm": True})


@on_mesh((2,))
def test_a_config_that_counted_all_ranks_is_sized_for_one_process(mesh, folder):
    """As it is when it was made before the mesh."""
    with mock.patch("shardwise.hf._trl_configs.is_in_mesh_job", lambda: False):
        name = published(folder)
        derived = trainer_for("GRPO", name, folder, mesh).args
        given = trainer_for("GRPO", name, folder, mesh, options={"generation_batch_size": 12}).args
    assert (derived.generation_batch_size, derived.steps_per_generation) == (6, 1)
    assert (given.generation_batch_size, given.steps_per_generation) == (12, 2)
