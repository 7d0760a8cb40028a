"""`shardwise run`: its options, and the environment that they give the ranks."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys

import torch

from shardwise._cli import rendezvous
from shardwise._cli.agent import run_ranks
from shardwise._comm import world


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "run",
        help="run a script on several ranks",
        description="Run a script on several ranks. If one fails, all stop, and the first cause is printed last.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "--nproc-per-node", type=int, metavar="N", help="ranks on this host (default: one per GPU, or 1)"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="how long a rank waits in a collective")
    parser.add_argument(
        "--max-restarts", type=int, default=0, metavar="N", help="start all ranks again after up to N failures"
    )
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module's name, as for python -m")
    parser.add_argument("--trace", action="store_true", help="record all collectives, and print them at the end")
    parser.add_argument("--verify", action="store_true", help="compare every op with one device (slow)")
    rendezvous.add_options(parser)
    # One positional, because argparse would drop a `--` that follows a positional of its own.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what each rank runs")
    return parser


def execute(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    local_ranks = max(1, torch.cuda.device_count()) if options.nproc_per_node is None else options.nproc_per_node
    try:
        _check(options, command, local_ranks)
        if options.timeout is not None:
            os.environ["SHARDWISE_TIMEOUT"] = str(options.timeout)
        meeting = rendezvous.from_options(options)
    except ValueError as error:
        options.parser.error(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _usable_cores() // local_ranks)))
    if meeting.backend is None:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    flags = [flag for flag in ("module", "trace", "verify") if getattr(options, flag)]
    return run_ranks(command, flags, local_ranks, meeting, options.max_restarts)


def _check(options: argparse.Namespace, command: list[str], local_ranks: int) -> None:
    if not command:
        raise ValueError("name the script to run, as in: shardwise run -n 2 train.py")
    if not options.module and not os.path.exists(command[0]):
        raise ValueError(f"there is no file {command[0]!r}; give a Python script's path, or -m and a module's name")
    if local_ranks < 1:
        raise ValueError(f"-n is {local_ranks}; a job needs at least 1 rank")
    if options.max_restarts < 0:
        raise ValueError(f"--max-restarts is {options.max_restarts}; give 0 or more")
    if options.timeout is not None and not 0 < options.timeout < math.inf:
        raise ValueError(f"--timeout is {options.timeout}; give a positive number of seconds")
    if options.timeout is None:
        world.timeout()  # refuses a bad SHARDWISE_TIMEOUT once, not on every rank


def _usable_cores() -> int:
    # torch counts the machine's physical cores, also those that a scheduler keeps from this process.
    if sys.platform == "linux":
        return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    return torch.get_num_threads()
