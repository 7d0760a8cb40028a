"""Time `auto_plan` on a Llama with 70 billion parameters, built on `meta`. It runs in one process."""

import argparse
import resource
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--sequence", type=int, default=2048)
    parser.add_argument("--vocabulary", type=int, default=128256)
    options = parser.parse_args()

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, vocab_size=options.vocabulary)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    ids = torch.randint(options.vocabulary, (2, options.sequence))
    mask = (torch.arange(options.sequence) < torch.tensor([[options.sequence], [options.sequence // 2]])).long()

    wall, cpu = time.perf_counter(), time.process_time()
    plan = sw.auto_plan(model, {"tp": options.ranks}, "tp", lambda m: m(ids, attention_mask=mask, labels=ids).loss)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(plan.explain())
    print(f"\n{model.num_parameters() / 1e9:.1f} billion parameters: {wall:.1f} s, {cpu:.1f} s of CPU time")
    print(f"peak memory of the whole process: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
