"""Tiny models from transformers with random weights, and how `auto_plan` does on each.

`shardwise run -n 2 tests/support/architectures.py [NAME ...]` prints the table in docs/auto-plan.md.
"""

import collections
import importlib
import json
import sys

import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import shardwise as sw
from shardwise._comm.observer import Observer

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {**TOKENS, **SIZES, "max_position_embeddings": 32}
DECODER = {**ENCODER, "num_key_value_heads": 2, "use_cache": False}
VISION = {**SIZES, "image_size": 16, "patch_size": 4}
TWO_STACKS = {
    **TOKENS,
    "d_model": 64,
    "decoder_start_token_id": 1,
    **{
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
    },
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}


def text():
    ids = torch.randint(3, TOKENS["vocab_size"], (3, 10))
    mask = (torch.arange(10) < torch.tensor([[10], [8], [5]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}


def captions():
    return {"input_ids": text()["input_ids"], "pixel_values": images()["pixel_values"], "return_loss": True}


def speech():
    return {"input_features": torch.randn(3, 8, 20), "labels": text()["labels"]}


# For each name: the model's class, its configuration, its batch, and what is special about it.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", DECODER, text, "grouped queries"),
    "qwen2": ("Qwen2ForCausalLM", DECODER, text, "biases on q, k and v"),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "head_dim": 16}, text, "tied head, capped logits"),
    "gemma3": ("Gemma3ForCausalLM", {**DECODER, "head_dim": 16}, text, "a norm for each head"),
    "olmo2": ("Olmo2ForCausalLM", DECODER, text, "a norm across all heads"),
    "phi": ("PhiForCausalLM", DECODER, text, "parallel block, partial rotary"),
    "phi3": ("Phi3ForCausalLM", DECODER, text, "fused q, k and v of unequal sizes"),
    "gpt2": ("GPT2LMHeadModel", {**ENCODER, "use_cache": False}, text, "transposed, fused weights"),
    "gpt_neox": ("GPTNeoXForCausalLM", ENCODER, text, "q, k and v fused head by head"),
    "gptj": ("GPTJForCausalLM", {**ENCODER, "rotary_dim": 8}, text, "interleaved rotary"),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", ENCODER, text, "fused, one key-value head"),
    "falcon": (
        "FalconForCausalLM",
        {**ENCODER, "new_decoder_architecture": True, "num_kv_heads": 2},
        text,
        "fused group by group",
    ),
    "bloom": ("BloomForCausalLM", {**TOKENS, "hidden_size": 64, "n_head": 4}, text, "ALiBi, a custom Function"),
    "mpt": ("MptForCausalLM", {**TOKENS, "d_model": 64, "n_heads": 4, "n_layers": 2}, text, "ALiBi, fused"),
    "opt": ("OPTForCausalLM", {**ENCODER, "ffn_dim": 128}, text, "positions read from the mask"),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}, text, "stacked experts"),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {**DECODER, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64},
        text,
        "routed and shared experts",
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        {**DECODER, "head_dim": 16, "num_local_experts": 4},
        text,
        "interleaved gates, attention sinks",
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {
            **DECODER,
            **EXPERTS,
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "kv_lora_rank": 16,
            "v_head_dim": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 16,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
        },
        text,
        "latent attention, experts",
    ),
    "mamba": ("MambaForCausalLM", {**TOKENS, "hidden_size": 64, "num_hidden_layers": 2}, text, "no attention"),
    "roberta": ("RobertaForMaskedLM", ENCODER, text, "tied head with a bias"),
    "distilbert": ("DistilBertForMaskedLM", {**ENCODER, "hidden_dim": 128}, text, "tied head"),
    "albert": ("AlbertForMaskedLM", {**ENCODER, "embedding_size": 32}, text, "one layer used twice"),
    "modernbert": ("ModernBertForMaskedLM", {**ENCODER, "cls_token_id": 1, "sep_token_id": 2}, text, "fused gate"),
    "t5": (
        "T5ForConditionalGeneration",
        {
            **TOKENS,
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        text,
        "position biases",
    ),
    "bart": ("BartForConditionalGeneration", {**TWO_STACKS, "max_position_embeddings": 32}, text, "cross attention"),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**TWO_STACKS, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32},
        speech,
        "convolutions, cross attention",
    ),
    "clip": (
        "CLIPModel",
        {"text_config": ENCODER, "vision_config": VISION, "projection_dim": 32},
        captions,
        "two towers",
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 16, "patch_size": 2, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 2},
        images,
        "windows, position biases",
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
        images,
        "convolutions",
    ),
}


def build(name, **changes):
    """The same model and batch on every call, in training mode and with its dropout."""
    kind, options, make_batch, _ = ARCHITECTURES[name]
    model_class = getattr(hf, kind)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**{**options, **changes})).train()
    with torch.device("cpu"):
        batch = make_batch()
    device = "cpu" if model.device.type == "meta" else model.device  # a mask steers the code, so it keeps its values
    return model, {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


class Collectives(Observer):
    def __init__(self):
        self.seen = collections.Counter()

    def collective(self, event, run):
        self.seen[event.kind, event.nbytes] += 1
        return run()


def step(model, loss_of):
    """The loss and gradients of one step, this rank's matrix operations, and its collectives."""
    torch.manual_seed(1)
    with FlopCounterMode(display=False) as work, Collectives() as traffic:
        loss = loss_of(model)
        loss.backward()
    results = [loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]
    return [r.full() if isinstance(r, sw.DistTensor) else r for r in results], work.get_total_flops(), traffic.seen


def held(model):
    return sum((p.local() if isinstance(p, sw.DistTensor) else p).numel() for p in model.parameters())


def compare(name, mesh, dim_name):
    """Check the planned model against one device. Returns this rank's shares of parameters and work, and its calls."""
    model, batch = build(name)
    batch = {key: value.to(sw.device()) if torch.is_tensor(value) else value for key, value in batch.items()}

    def loss_of(model):
        return model(**batch).loss

    expected, whole_work, _ = step(model.to(sw.device()), loss_of)
    whole_size, model = held(model), build(name)[0].to(sw.device())
    plan = sw.auto_plan(model, mesh, dim_name, loss_of)
    found, work, calls = step(sw.parallelize(model, mesh, json.loads(json.dumps(plan))), loss_of)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    return held(model) / whole_size, work / whole_work, calls.total()


def main():
    hf.logging.set_verbosity_error()
    mesh = sw.init_mesh(tp=-1)
    say = print if sw.rank() == 0 else lambda *_, **__: None
    say("| Model | Has | Parameters | Work | Collectives |\n|---|---|--:|--:|--:|")
    for name in sys.argv[1:] or ARCHITECTURES:
        try:
            figures = "{:.0%} | {:.0%} | {}".format(*compare(name, mesh, "tp"))
        except Exception as error:
            figures = f"failed: {' '.join(str(error).split())[:200]} | |"
        say(f"| {name} | {ARCHITECTURES[name][-1]} | {figures} |", flush=True)


if __name__ == "__main__":
    main()


def experts_send_more():
    """Whether transformers is so old that its experts send their weights and a mask too, and invert the order."""
    return not hasattr(importlib.import_module("transformers.integrations.moe"), "_unsort")
