"""`shardwise run` with real processes. Scripts import torch only where they need it, which keeps these quick."""

import contextlib
import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from shardwise._cli import main

PATIENCE = 120

PREAMBLE = """
import os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
pathlib.Path(f"pid-{os.getpid()}").touch()

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def ready_and_wait():
    pathlib.Path(f"ready-{rank}").touch()
    time.sleep(600)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def sum_of_ranks():
    import torch, torch.distributed as dist
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    total = torch.tensor(rank)
    dist.all_reduce(total)
    return total.item()
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


class Job:
    def __init__(self, folder, body, options, arguments, environment):
        self.folder = folder
        folder.mkdir()
        (folder / "script.py").write_text(PREAMBLE + textwrap.dedent(body))
        script = "script" if "-m" in options else "script.py"
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        self.launcher = subprocess.Popen(
            [sys.executable, "-m", "shardwise", "run", *options, script, *arguments],
            cwd=folder,
            env={**inherited, "TMPDIR": str(folder), **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def wait_until_ready(self):
        wait_until(lambda: len(list(self.folder.glob("ready-*"))) == 2)

    def living(self):
        found = []
        for path in self.folder.glob("pid-*"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(path.name.removeprefix("pid-")))
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def finish(self):
        output, self.errors = self.launcher.communicate(timeout=PATIENCE)
        self.lines = sorted(output.splitlines())
        wait_until(lambda: not self.living())
        return self.launcher.returncode


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(body, options="-n 2", arguments=(), **environment):
        jobs.append(Job(tmp_path / str(len(jobs)), body, options.split(), arguments, environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.launcher.kill()
        job.launcher.wait()


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"shardwise {importlib.metadata.version('shardwise')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the script"),
        ("missing.py", "no file 'missing.py'"),
        ("-n 0 -m job", "-n is 0"),
        ("--timeout 0 -m job", "--timeout is 0"),
        ("--max-restarts -1 -m job", "--max-restarts is -1"),
        ("--nnodes 3:2 -m job", "--nnodes is '3:2'"),
        ("--nnodes 2 -m job", "add --rdzv-endpoint"),
        ("--nnodes 2 --node-rank 2 -m job", "give 0 to 1"),
        ("--nnodes 2 --master-addr 127.0.0.1 --rdzv-backend static -m job", "add --node-rank"),
        ("--nnodes 2 --master-addr 127.0.0.1 --node-rank 0 --max-restarts 1 -m job", "use --rdzv-backend c10d"),
        ("--nnodes 2 --master-addr 127.0.0.1 --rdzv-conf oops -m job", "write KEY=VALUE"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit) as refusal:
        main(["run", *arguments.split()])
    assert refusal.value.code == 2
    assert message in capsys.readouterr().err


def test_ranks_get_their_arguments_timeout_and_share_of_the_cores(start):
    arguments = ["--", "-n", "5", "two words", "${local_rank}", "$$", "", "--help"]
    body = 'say(rank, __name__, sys.argv[1:], os.environ["SHARDWISE_TIMEOUT"], os.environ["OMP_NUM_THREADS"])'
    job = start(body, "-n 2 --timeout 7.5", arguments)
    assert job.finish() == 0
    assert job.errors == ""
    threads = int(job.lines[0].split()[-1])
    assert 1 <= threads <= max(1, os.cpu_count() // 2)
    assert job.lines == [f"{rank} __main__ {arguments} 7.5 {threads}" for rank in range(2)]


def test_a_module_runs_with_the_users_thread_count(start):
    job = start('say(__name__, __spec__.name, os.environ["OMP_NUM_THREADS"])', "-n 1 -m", OMP_NUM_THREADS="3")
    assert job.finish() == 0
    assert job.lines == ["__main__ script 3"]


def test_two_jobs_run_at_once_and_listen_on_loopback_only(start):
    body = """
        say(sum_of_ranks())
        pathlib.Path(f"ready-{rank}").touch()
        wait_for("go")
    """
    jobs = [start(body), start(body)]
    for job in jobs:
        job.wait_until_ready()
    for job in jobs:
        processes = [psutil.Process(job.launcher.pid), *job.living()]
        sockets = [connection for process in processes for connection in process.net_connections()]
        assert {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"} == {"127.0.0.1"}
        (job.folder / "go").touch()
        assert job.finish() == 0
        assert job.lines.count("1") == 2


def test_the_first_error_is_printed_last_and_once(start):
    job = start("""
        sum_of_ranks()
        if rank == 1:
            raise KeyError("the " + "cause")
        sum_of_ranks()
    """)
    assert job.finish() == 1
    assert "shardwise: rank 1 raised:\n" in job.errors
    assert job.errors.endswith("KeyError: 'the cause'\n")
    assert job.errors.count("Traceback") == job.errors.count("the cause") == 1
    assert "runpy" not in job.errors


def test_a_killed_rank_is_the_cause_of_its_peers_errors(start):
    job = start("""
        sum_of_ranks()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        sum_of_ranks()
    """)
    assert job.finish() == 128 + signal.SIGKILL
    assert job.errors.splitlines()[-1].startswith("shardwise: rank 1 was killed by SIGKILL")
    assert "Traceback" not in job.errors


def test_an_exit_message_on_all_ranks_is_printed_once(start):
    job = start('sys.exit("no data")')
    assert job.finish() == 1
    assert job.errors in [f"shardwise: rank {rank} exited: no data\n" for rank in range(2)]


def test_a_rank_that_ignores_sigterm_and_a_dead_ranks_child_are_stopped(start):
    job = start("""
        if rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready_and_wait()
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path(f"pid-{child.pid}").touch()
        wait_for("ready-0")
        sys.exit(3)
    """)
    assert job.finish() == 3
    assert job.errors == "shardwise: rank 1 exited with status 3\n"


def test_a_stuck_thread_does_not_keep_a_failed_rank_alive(start):
    job = start("import threading; threading.Thread(target=time.sleep, args=(600,)).start(); 1 / 0", "-n 1")
    assert job.finish() == 1
    assert job.errors.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
def test_a_signal_stops_all_ranks(start, sent):
    job = start("ready_and_wait()")
    job.wait_until_ready()
    job.launcher.send_signal(sent)
    assert job.finish() == 128 + sent
    assert job.errors == f"shardwise: stopped all ranks on {sent.name}\n"


def test_ranks_do_not_outlive_a_killed_launcher(start):
    job = start("ready_and_wait()")
    job.wait_until_ready()
    assert len(job.living()) == 2
    job.launcher.kill()
    job.finish()
    assert job.living() == []


def test_restarted_ranks_find_each_other(start):
    body = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        sum_of_ranks()
        if attempt == "0" and rank == 1:
            raise OSError("bad luck")
        say("attempt", attempt, "sum", sum_of_ranks())
    """
    job = start(body, "-n 2 --max-restarts 1")
    assert job.finish() == 0
    assert job.lines.count("attempt 1 sum 1") == 2
    assert "starting all ranks again, because rank 1 raised" in job.errors


@pytest.mark.parametrize("per_host", ["--node-rank {host}", "--rdzv-conf is_host={host}"], ids=["static", "c10d"])
def test_two_launchers_form_one_job(start, per_host):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"-n 1 --nnodes 2 --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1 {per_host}"
    loopback = socket.if_indextoname(1)
    body = 'say("sum", sum_of_ranks(), "of", os.environ["WORLD_SIZE"])'
    jobs = [start(body, options.format(host=host), GLOO_SOCKET_IFNAME=loopback) for host in range(2)]
    for job in jobs:
        assert job.finish() == 0
        assert "sum 1 of 2" in job.lines
