"""A tensor parallel training step of a Llama, three ways: shardwise run -n 2 benchmarks/llama_step.py"""

import harness
import memory
import shardwise as sw
import tensor_parallel
import timing
import workload

CONTENDERS = {
    "hand-written": tensor_parallel.by_hand,
    "shardwise": tensor_parallel.with_shardwise,
    "DTensor": tensor_parallel.with_dtensor,
}


def main() -> None:
    parser = harness.parser(__doc__, rounds=48)
    workload.add_options(parser)
    parser.add_argument("--free-wire", action="store_true", help="in one process, with collectives that move nothing")
    parser.add_argument("--memory", action="store_true", help="measure the peak memory too")
    options = parser.parse_args()
    if options.free_wire:
        harness.use_free_wire(2)
    device = harness.start(options)
    if workload.HEADS % sw.world_size():
        raise SystemExit(f"{workload.HEADS} heads do not divide evenly among {sw.world_size()} ranks; use 1, 2 or 4")

    def make_step(name: str, hidden: int) -> memory.Step:
        model = CONTENDERS[name](workload.build_llama(hidden), device)
        return workload.training_step(model, options.batch, options.sequence, device)

    if options.memory:
        harness.report_peaks(
            options, "Peak memory of a step", memory.peaks(CONTENDERS, make_step, options.hidden, device)
        )
    title = f"Step, {workload.describe(options)}" + ", free wire" * options.free_wire
    timing.compare(options, title, {name: make_step(name, options.hidden) for name in CONTENDERS}, device)


if __name__ == "__main__":
    main()
