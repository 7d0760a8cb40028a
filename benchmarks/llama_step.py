"""Time a tensor parallel training step of a Llama three ways: shardwise run -n 2 benchmarks/llama_step.py"""

import argparse

import torch

import shardwise as sw
import tensor_parallel
import timing
import workload

BASE = "hand-written"
CONTENDERS = {
    BASE: tensor_parallel.by_hand,
    "shardwise": tensor_parallel.with_shardwise,
    "DTensor": tensor_parallel.with_dtensor,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_options(parser)
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each contender")
    options = parser.parse_args()
    if options.rounds < 2:
        raise SystemExit(f"--rounds is {options.rounds}; a spread needs at least 2")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda needs a GPU, and torch finds none; use --device cpu")

    sw.init_mesh(tp=-1)
    if workload.HEADS % sw.world_size():
        raise SystemExit(f"{workload.HEADS} heads do not divide evenly among {sw.world_size()} ranks; use 1, 2 or 4")
    torch.set_num_threads(1)
    device = sw.device() if options.device == "cuda" else torch.device("cpu")
    models = {name: cut(workload.build_llama(options.hidden), device) for name, cut in CONTENDERS.items()}
    steps = {
        name: workload.training_step(model, options.batch, options.sequence, device) for name, model in models.items()
    }
    results = timing.interleave(steps, options.rounds, device)
    difference = timing.check_losses(results, BASE)
    if sw.rank() == 0:
        print(f"Llama, hidden {options.hidden}, {workload.LAYERS} layers, batch {options.batch} x {options.sequence}")
        print(f"{sw.world_size()} ranks on {device.type}, torch {torch.__version__}, {options.rounds} rounds")
        print(timing.table(results, BASE))
        print(f"The losses agree within {difference:.1e}.")


if __name__ == "__main__":
    main()
