"""The model, data and training step that the benchmarks share."""

import argparse
import itertools
from collections.abc import Callable

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS, HEADS, VOCABULARY = 4, 4, 512


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--sequence", type=int, default=128)


def describe(options: argparse.Namespace) -> str:
    return f"hidden {options.hidden}, batch {options.batch} x {options.sequence}"


def build_llama(hidden: int) -> LlamaForCausalLM:
    """The same weights on every call and on every rank."""
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=hidden // 3 * 8,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def training_step(model: nn.Module, batch: int, sequence: int, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that runs forward, backward and AdamW on the next batch, and returns the loss."""
    generator = torch.Generator().manual_seed(1)
    batches = itertools.cycle(torch.randint(VOCABULARY, (16, batch, sequence), generator=generator).to(device))
    # A group for each tensor type, because DTensor's foreach ops refuse plain tensors.
    groups: dict[type, list[nn.Parameter]] = {}
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        groups.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], lr=1e-4)

    def step() -> torch.Tensor:
        ids = next(batches)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
