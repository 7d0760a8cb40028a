"""`shardwise run` with real processes: options, and jobs that go well."""

import os

import pytest

import shardwise as sw
from jobs import sockets_of
from jobs import start as start
from shardwise._cli import main


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"shardwise {sw.__version__}\n"


@pytest.mark.parametrize("options", ["", "-n gpu", "-n auto"])
def test_there_is_one_rank_for_each_gpu(monkeypatch, options):
    counts = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("shardwise._cli.run.run_job", lambda command, flags, ranks, *_: counts.append(ranks))
    assert main(["run", *options.split(), "-m", "job"]) == 0 and counts == [8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the script"),
        ("missing.py", "no file 'missing.py'"),
        ("/", "'/' is a folder"),
        ("-n 0 -m job", "-n is 0"),
        ("--standalone --nproc_per_node=0 -m job", "-n is 0"),
        ("--nproc_per_node cpu --max_restarts -1 -m job", "--max-restarts is -1"),
        ("--nnodes 2 --master_addr 127.0.0.1 --master_port 1 --node_rank 2 -m job", "give 0 to 1"),
        (
            "--nnodes 2 --rdzv_endpoint 127.0.0.1:1 --rdzv_id a --rdzv_backend static --local_addr a -m job",
            "add --node",
        ),
        ("--timeout 1e99 -m job", "--timeout is 1e+99"),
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
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bad_timeout_in_the_environment_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("SHARDWISE_TIMEOUT", "soon")
    with pytest.raises(SystemExit):
        main(["run", "-m", "job"])
    assert "SHARDWISE_TIMEOUT is 'soon'" in capsys.readouterr().err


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


def test_a_script_starts_workers_as_it_does_under_python(start):
    body = """
        import multiprocessing

        def double(number):
            return 2 * number

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    say(method, pool.apply(double, [21]))
    """
    job = start(body, "-n 1")
    assert job.finish() == 0, job.errors
    assert job.lines == ["fork 42", "spawn 42"]


def test_a_job_that_succeeds_leaves_no_child_behind(start):
    job = start("start_child(); start_child(start_new_session=True)", "-n 1")
    assert job.finish() == 0
    assert len(list(job.folder.glob("pid-*"))) == 3


def test_two_jobs_run_at_once_on_loopback_only_with_their_tools_and_a_log_on_rank_0(start):
    body = """
        start_mesh()
        loss = x.sum()
        if rank == 0:
            say(f"loss {loss:.1f}", loss.item(), "28." in repr(loss), "4/dp" in repr(x))
        ready()
        wait_for("go")
        if sys.argv[1:]:
            x.full() if rank else sw.barrier()
    """
    traced, verified = start(body, "-n 2 --trace"), start(body, "-n 2 --verify", ["out of step"])
    for job in (traced, verified):
        job.wait_until_ready()
    for job in (traced, verified):
        sockets = sockets_of(job.launcher.pid, *(process.pid for process in job.living()))
        listening = [connection.laddr.ip for connection in sockets if connection.status == "LISTEN"]
        assert len(listening) >= 3 and set(listening) == {"127.0.0.1"}
        (job.folder / "go").touch()

    logged = "loss 28.0 28.0 True True\n"
    assert traced.finish() == 0, traced.errors
    assert traced.output.startswith(logged) and traced.output.count("all_reduce") == 1
    assert verified.finish() == 1
    assert verified.output == logged and "RuntimeError: verify: " in verified.errors


@pytest.mark.parametrize("given", ["", "random", "0"])
def test_all_ranks_order_a_set_of_strings_alike(start, given):
    job = start('say(os.environ["PYTHONHASHSEED"], *set("abcdefghijklmnop"))', PYTHONHASHSEED=given)
    assert job.finish() == 0, job.errors
    assert job.lines[0] == job.lines[1]
    assert job.lines[0].startswith("0 ") == (given == "0")
