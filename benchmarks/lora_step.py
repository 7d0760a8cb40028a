"""A LoRA step with dropout and checkpointing, ZeRO 3 against FSDP2: shardwise run -n 2 benchmarks/lora_step.py"""

import peft
from torch import nn

import data_parallel
import shardwise as sw
import timing
import workload


def adapted(hidden: int, dropout: float) -> nn.Module:
    model = workload.build_llama(hidden)
    model.activation_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=dropout))


def main() -> None:
    options, device = data_parallel.parse_options(__doc__)

    def steps(dropout: float) -> timing.Steps:
        names = ("FSDP2", "ZeRO 3")
        return {
            name: data_parallel.make_step(name, adapted(options.hidden, dropout), options, device) for name in names
        }

    with sw.random_mode("fast"):
        results = timing.interleave(steps(0.1), options.rounds, device)
        timing.report(options, "LoRA with dropout and checkpointing", results)
        # The two draw different masks, so their losses are compared without dropout.
        timing.check_losses(timing.interleave(steps(0.0), rounds=0, device=device))


if __name__ == "__main__":
    main()
