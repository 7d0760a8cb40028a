"""Jobs in which something breaks. `Job.finish` also checks that no process is left."""

import os
import signal
import time

import pytest

from jobs import start as start
from jobs import wait_until


def test_the_first_error_is_printed_last_and_once_and_after_the_trace(start):
    body = """
        start_mesh()
        x.sum()
        try:
            if rank == 1:
                raise KeyError("the " + "cause")
            x.sum()
        except KeyError:
            torch.distributed.destroy_process_group()  # so that rank 0's error comes earlier
            time.sleep(0.5)
            raise
    """
    job = start(body, "-n 2 --trace")
    assert job.finish() == 1
    assert "shardwise: rank 1 raised:\n" in job.errors
    assert job.errors.endswith("KeyError: 'the cause'\n")
    assert job.errors.count("Traceback") == job.errors.count("the cause") == 1
    assert "runpy" not in job.errors and "contextlib" not in job.errors
    assert job.output.count("all_reduce") == 1


@pytest.mark.slow
def test_an_error_comes_before_those_that_verify_raises_because_of_it(start):
    job = start("start_mesh(); x.full()\nif rank: raise KeyError('cause')\nx.full()", "-n 2 --trace --verify")
    assert job.finish() == 1
    assert job.errors.startswith(
        f'shardwise: rank 1 raised:\nTraceback (most recent call last):\n  File "{job.script}"'
    )
    assert job.errors.endswith("KeyError: 'cause'\n") and "all_gather" in job.output


def test_an_exit_message_on_all_ranks_is_printed_once_after_their_exit_handlers(start):
    job = start('import atexit; atexit.register(lambda: time.sleep(0.5) or say("flushed")); sys.exit("no data")')
    assert job.finish() == 1
    assert job.errors in [f"shardwise: rank {rank} exited: no data\n" for rank in range(2)]
    assert "flushed" in job.lines


@pytest.mark.parametrize(("sent", "words"), [(signal.SIGKILL, "out of memory"), (signal.SIGSEGV, "os.kill(")])
def test_a_killed_rank_stops_the_others(start, sent, words):
    job = start(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if rank == 1:
            os.kill(os.getpid(), {sent.value})
        time.sleep(600)
    """)
    assert job.finish() == 128 + sent
    (line,) = job.errors.splitlines()
    assert line.startswith(f"shardwise: rank 1 was killed by {sent.name}") and words in line


def test_stubborn_ranks_threads_and_children_are_stopped_in_time(start):
    job = start("""
        if rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            start_child(start_new_session=True)
            ready()
            time.sleep(600)
        import threading
        threading.Thread(target=time.sleep, args=(600,)).start()
        start_child()
        wait_for("ready-0")
        ready()
        sys.exit(3)
    """)
    job.wait_until_ready()
    began = time.monotonic()
    assert job.finish() == 3
    assert job.errors == "shardwise: rank 1 exited with status 3\n"
    assert time.monotonic() - began < 15


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
def test_a_signal_stops_all_ranks_and_says_where_they_were(start, sent):
    job = start("ready(); time.sleep(600)")
    job.wait_until_ready()
    time.sleep(0.3)
    os.kill(job.launcher.pid, sent)
    assert job.finish() == 128 + sent
    assert job.errors.splitlines() == [
        "shardwise: this is where the ranks were:",
        f"  ranks 0, 1: at {job.line('time.sleep(600)')}",
        f"shardwise: stopped all ranks on {sent.name}",
    ]


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_a_save(start):
    job = start("signal.signal(signal.SIGTERM, lambda *_: open('asked', 'w')); ready(); time.sleep(600)", "-n 1")
    job.wait_until_ready(1)
    os.kill(job.launcher.pid, signal.SIGTERM)
    job.wait_until((job.folder / "asked").exists)
    os.kill(job.launcher.pid, signal.SIGINT)
    assert job.finish() == 128 + signal.SIGINT


def test_nohup_keeps_a_job_running(start):
    job = start("ready(); wait_for('go')", "-n 1", ignored=[signal.SIGHUP])
    job.wait_until_ready(1)
    os.kill(job.launcher.pid, signal.SIGHUP)
    (job.folder / "go").touch()
    assert job.finish() == 0, job.errors


def test_nothing_outlives_a_killed_launcher_not_even_a_frozen_rank(start):
    job = start("start_child(); ready(); time.sleep(600) if rank else os.kill(os.getpid(), signal.SIGSTOP)")
    job.wait_until_ready()
    assert len(job.living()) == 4
    job.launcher.kill()
    wait_until(lambda: not job.living())


def test_a_stalled_rank_and_the_line_that_waits_for_it_are_named(start):
    body = """
        start_mesh()
        weight = sw.shard_tensor(torch.ones(2), mesh, [None], requires_grad=True)
        for step in range(2):
            loss = (x @ weight).sum()
            if rank == 1 and step == 1:
                time.sleep(600)
            loss.backward()
    """
    job = start(body, "-n 2 --timeout 5")
    assert job.finish() == 1
    assert job.errors.count("Traceback") == 1 and "Timed out waiting 5000ms" in job.errors
    assert job.errors.splitlines()[-4:-1] == [
        "  rank 0: waiting in all_reduce among ranks 0, 1, in the backward pass,",
        f"    at {job.line('loss.backward()')}",
        f"  rank 1: at {job.line('time.sleep(600)')}",
    ]


WAYS_TO_TRAIN = {
    "tp": 'sw.parallelize(model, mesh, {"0": {"column": "dp"}, "2": {"row": "dp"}}); x = x.full().requires_grad_()',
    "zero 1": 'optimizer = lambda: sw.shard_optimizer(sgd(), mesh, "dp")',
    "zero 3": 'sw.fully_shard(model, mesh, "dp")',
    "pipeline": 'pipe = sw.Pipeline(model, mesh, "dp"); x = x.full()',
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "line", "wait"),
    [
        ("tp", "loss = ", "all_reduce among ranks 0, 1, for square"),
        ("tp", "loss.backward()", "all_reduce among ranks 0, 1, in the backward pass"),
        ("zero 1", "optimizer.step()", "all_gather among ranks 0, 1, for step"),
        ("zero 3", "loss = ", "all_gather among ranks 0, 1, for Sequential.0"),
        ("zero 3", "loss.backward()", "all_gather among ranks 0, 1, for Sequential.2"),
        ("pipeline", "pipe.step(", "a receive from rank 1, for step"),
    ],
)
def test_each_kind_of_wait_is_named(start, way, line, wait):
    body = f"""
        import torch._dynamo  # only some ranks would load it, in the middle of a step
        start_mesh()
        model, pipe = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)), None
        optimizer = sgd = lambda: torch.optim.SGD(model.parameters(), lr=0.1)
        {WAYS_TO_TRAIN[way]}
        optimizer = optimizer()
        for step in range(5):  # the last runs by the shortcuts
            stall = lambda place: rank == 1 and step == 4 and sys.argv[1].startswith(place) and time.sleep(600)
            if pipe:
                stall("pipe")
                pipe.step(lambda model, x: model(x).sum(), x.chunk(2))
                continue
            stall("loss =")
            loss = model(x).square().mean()
            stall("loss.")
            loss.backward()
            stall("optimizer")
            optimizer.step()
    """
    job = start(body, "-n 2 --timeout 10", [line])
    assert job.finish() == 1
    assert job.errors.splitlines()[-4:-1] == [
        f"  rank 0: waiting in {wait},",
        f"    at {job.line(line)}",
        f"  rank 1: at {job.line('time.sleep(600)')}",
    ]


def test_a_rank_that_leaves_early_is_named(start):
    job = start("""
        start_mesh()
        x.full()
        if rank == 0:
            sys.exit(0)
        whole = x.full()
    """)
    assert job.finish() == 1
    assert job.errors.splitlines()[-4:-1] == [
        f"  rank 0: left, at {job.line('sys.exit(0)')}",
        "  rank 1: waiting in all_gather among ranks 0, 1, for full,",
        f"    at {job.line('whole = x.full()')}",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x.full() if rank else sw.barrier()", ["rank 0: a barrier", "rank 1: all_gather"]),
        ("os.kill(os.getpid(), signal.SIGSTOP) if rank else x.full()", ["for full", "rank 1: gave no answer"]),
        ("(x if rank else x[:, :1]).full()", ["different collectives", "16 bytes", "32 bytes"]),
        ("time.sleep(600) if rank else torch.distributed.barrier()", ["waiting in torch.distributed.barrier"]),
    ],
    ids=["skips", "frozen", "other size", "torch's own"],
)
def test_ranks_that_do_not_meet(start, body, words):
    job = start(
        f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nstart_mesh()\n{body}", "-n 2 --timeout 4"
    )
    assert job.finish() != 0
    place, code = job.line(body).split(": ", 1)
    # A disagreement names each side's line, and its traceback has the code.
    where = [f"at {place}\n", code] if "different collectives" in job.errors else [job.line(body)]
    assert all(part in job.errors for part in [*words, *where]), job.errors


@pytest.mark.slow
def test_ranks_that_wait_for_each_other_are_told_from_the_one_that_left(start):
    job = start("start_mesh(); x.full()\nif rank: x.full()", "-n 3")
    assert job.finish() == 1
    assert "  rank 0: left, at the end of the script\n" in job.errors and job.errors.count("Traceback") == 1
    assert "waiting in all_gather" in job.errors and job.line("if rank: x.full()") in job.errors


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_signal_reaches_ranks_that_are_inside_collectives(start, victim):
    job = start("start_mesh(); say(os.getpid()) if rank else None; ready()\nwhile True: x.full()")
    job.wait_until_ready()
    began = time.monotonic()
    sent = signal.SIGKILL if victim == "rank" else signal.SIGINT
    os.kill(int(job.output) if victim == "rank" else job.launcher.pid, sent)
    assert job.finish() == 128 + sent
    assert time.monotonic() - began < 15
    assert sent.name in job.errors.splitlines()[-1] and "Traceback" not in job.errors


def test_a_batch_for_each_rank_stops_the_job_and_is_named(start):
    job = start("""
        start_mesh()
        model = sw.parallelize(torch.nn.Linear(4, 4), mesh, {"": {"column": "dp"}})
        batch = torch.full((2, 4), float(rank), device=sw.device())
        say(model(batch).sum().item())
    """)
    assert job.finish() == 1
    last = job.errors.splitlines()[-1]
    assert all(
        words in last
        for words in (job.line("say(model").split(": ")[0], "differs between ranks", "from_local", "shard_dataloader")
    ), last
    assert job.output == ""


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--verify"])
def test_a_gather_on_one_rank_that_pairs_with_the_next_fails_the_job(start, options):
    body = """
        start_mesh()
        y = -x
        if rank == 0:
            say(x.full().sum().item())
        whole = y.full()
    """
    job = start(body, f"-n 2 {options}")
    assert job.finish() == 1
    assert job.output == "" and job.line("x.full()").split(": ")[0] in job.errors


def test_ranks_that_wait_in_different_groups_are_stopped_and_a_slow_one_is_not(start):
    body = """
        start_mesh()
        pair = sw.shard_tensor(torch.ones(2), sw.ProcessMesh([1, 0], ["x"]), ["x"])
        time.sleep(2 * rank)
        say(pair.sum().item())
        pair.full() if rank else sw.save({}, "checkpoint")
    """
    job = start(body)
    assert job.finish() == 1
    assert job.lines == ["2.0", "2.0"] and "wait for each other" in job.errors
    line = job.line("pair.full()").split(": ")[0]
    assert f"rank 0: shardwise.save, at {line}" in job.errors
    assert f"rank 1: all_gather among ranks 0, 1, for full, at {line}" in job.errors


@pytest.mark.slow
def test_the_timeout_covers_a_process_group_that_the_script_starts(start):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        start_mesh()
        time.sleep(600) if rank else dist.barrier()
    """
    job = start(body, "-n 2 --timeout 4")
    assert job.finish() == 1
    assert "Timed out waiting 4000ms" in job.errors


def test_a_restarted_job_has_the_losses_of_an_unbroken_one(start):
    body = """
        import contextlib
        start_mesh()

        def train(name):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
            sw.fully_shard(model.to(sw.device()), mesh, "dp")
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
            samples = torch.utils.data.DataLoader(torch.randn(24, 2), batch_size=3, shuffle=True)
            loader = sw.shard_dataloader(samples, mesh, "dp")
            state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
            with contextlib.suppress(FileNotFoundError):
                sw.load(state, name)
            for batch in loader:
                loss = model(batch).square().mean()
                if rank == 0:
                    say(name, state["step"], loss.item())
                if (name, attempt, rank, state["step"]) == ("broken", 0, 1, 4):
                    os.kill(os.getpid(), signal.SIGKILL)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
                if state["step"] == 3:
                    sw.save(state, name)

        if attempt == 0:
            train("unbroken")
        train("broken")
    """
    job = start(body, "-n 2 --max-restarts 1")
    assert job.finish() == 0, job.errors
    rows = [line.split(maxsplit=1) for line in job.output.splitlines()]
    unbroken, broken = ([loss for run, loss in rows if run == name] for name in ("unbroken", "broken"))
    assert len(set(unbroken)) == 8
    assert broken[-5:] == unbroken[3:] and broken[:-5] in (unbroken[:4], unbroken[:5])
    assert "starting all ranks again, because rank 1 was killed by SIGKILL" in job.errors
    assert "Traceback" not in job.errors


def test_restarts_run_out(start):
    job = start("raise OSError(f'attempt {attempt}')", "-n 1 --max-restarts 2")
    assert job.finish() == 1
    assert job.errors.count("starting all ranks again") == 2 and job.errors.endswith("OSError: attempt 2\n")
