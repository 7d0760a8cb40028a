"""Start, watch and stop a host's ranks with PyTorch's elastic agent."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, cast

from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException, SubprocessContext
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousHandler

from shardwise._cli import rank
from shardwise._cli.failure import Failure, first_failure


class _Agent(LocalElasticAgent):
    """Stops ranks promptly, and notes which had ended by themselves."""

    def __init__(self, spec: WorkerSpec, folder: str) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=folder))
        self.folder = folder
        self.failure: Failure | None = None
        self.exit_codes: dict[int, int | None] = {}

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if self.failure:
            _say(f"starting all ranks again, because {self.failure.text}")
        self.failure, self.exit_codes = None, {}
        for worker in worker_group.workers:
            rank.error_path(self.folder, worker.global_rank).unlink(missing_ok=True)
        pids: dict[int, Any] = super()._start_workers(worker_group)
        self._take_over_stopping(cast(SubprocessContext, self._pcontext), worker_group)
        return pids

    def _take_over_stopping(self, context: SubprocessContext, worker_group: WorkerGroup) -> None:
        # The context calls its own `close` when a rank fails, with a wait of 30 s that no option changes.
        close = context.close
        processes = {w.global_rank: context.subprocess_handlers[w.local_rank].proc for w in worker_group.workers}

        def stop(death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
            if self.exit_codes:
                return
            self.exit_codes = {number: process.poll() for number, process in processes.items()}
            if set(self.exit_codes.values()) == {0}:
                return
            try:
                close(death_sig, rank.GRACE_SECONDS)
            finally:
                # Each rank leads a process group, in which its children may outlive it.
                for process in processes.values():
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)

        context.close = stop  # type: ignore[method-assign]

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result: RunResult = super()._monitor_workers(worker_group)
        if result.failures:
            self.failure = first_failure(self.folder, self.exit_codes)
        return result


def run_ranks(
    command: Sequence[str], is_module: bool, local_ranks: int, handler: RendezvousHandler, max_restarts: int
) -> int:
    """Run the job to its end, and return the launcher's exit status."""
    if "LOGLEVEL" not in os.environ:
        # The agent logs each signal that it sends, which buries the cause.
        logging.getLogger("torch.distributed.elastic.multiprocessing").setLevel(logging.CRITICAL)
        logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="shardwise-run-") as folder:
        kind = "module" if is_module else "script"
        arguments = ("-u", "-P", rank.__file__, folder, str(os.getpid()), kind, *command)
        spec = WorkerSpec(
            role="default",
            local_world_size=local_ranks,
            entrypoint=sys.executable,
            # The agent reads arguments as `string.Template`s.
            args=tuple(argument.replace("$", "$$") for argument in arguments),
            rdzv_handler=handler,
            max_restarts=max_restarts,
        )
        agent = _Agent(spec, folder)
        try:
            result = agent.run()
        except (SignalException, KeyboardInterrupt) as interrupt:
            # The rendezvous stays open, so that the other hosts can go on without this one.
            received = interrupt.sigval if isinstance(interrupt, SignalException) else signal.SIGINT
            _say(f"stopped all ranks on {received.name}")
            return 128 + received
        except (RendezvousError, DistError) as error:
            _say(f"could not meet the other hosts; check --nnodes and the endpoint on each: {error!r}")
            return 1
        handler.shutdown()
    if agent.failure:
        _say(agent.failure.text)
        return agent.failure.exit_status
    return int(result is not None and result.is_failed())


def _say(text: str) -> None:
    print(f"shardwise: {text}", file=sys.stderr, flush=True)
