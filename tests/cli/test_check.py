"""`shardwise check`."""

import json
import os
import subprocess
import sys

import pytest
import torch

import cuda_standin
from ranks import on_cuda, on_mesh
from shardwise._cli import main
from shardwise._comm import collectives
from shardwise._tools import check
from shardwise._tools.check import TRIALS
from shardwise._tools.cost import machine


def command(folder, *options, **environment):
    arguments = [sys.executable, "-m", "shardwise", "check", *options]
    environment = {**os.environ, **environment}
    return subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


def rows(output):
    return {line[:18].strip(): line[18:] for line in output.splitlines()}


def test_it_prints_a_table_and_writes_the_machines_figures(tmp_path):
    skipped = [name for name in TRIALS if name not in ("collectives", "checkpoint")]
    done = command(tmp_path, "-n", "2", "--machine", "machine.json", "--skip", *skipped)
    assert done.returncode == 0, done.stderr
    table = rows(done.stdout)
    assert table["job"] == "2 ranks on 1 host" and table["torch"] == torch.__version__
    assert table["collectives"].startswith("ok") and table["compile"] == "skipped"
    assert "bandwidth" in table["within a host"] and "latency" in table["within a host"]
    assert os.listdir(tmp_path) == ["machine.json"]
    assert machine.read(json.loads((tmp_path / "machine.json").read_text())).ranks_per_host == 2


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_all_checks_hold(tmp_path, ranks):
    done = command(tmp_path, "-n", ranks)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(rows(done.stdout)[name].startswith("ok") for name in TRIALS if name != "uva")


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="the stand-in needs a torch without CUDA")
def test_a_check_that_fails_sets_the_status(tmp_path):
    """The stand-in has no driver that could map host memory."""
    done = command(tmp_path, "-n", "2", "--skip", "compile", **cuda_standin.environment())
    assert done.returncode == 1 and "these checks failed: uva" in done.stderr, done.stdout + done.stderr
    assert [name for name, text in rows(done.stdout).items() if text == "FAILED"] == ["uva"]


def run_quick_trials(folder):
    for name, trial in TRIALS.items():
        if name not in ("uva", "compile"):
            trial(*[str(folder)] * (name == "checkpoint"))


@pytest.mark.slow
@on_mesh((3,), (2, 2))
def test_the_trials_hold_on_uneven_shards(mesh, folder):
    run_quick_trials(folder)


@on_cuda((2,))
def test_the_trials_hold_on_cuda(mesh, folder):
    run_quick_trials(folder)


@on_mesh((2,))
def test_a_wrong_sum_on_one_rank_is_reported(mesh, monkeypatch, capsys):
    def all_reduce(tensor, *args, original=collectives.all_reduce):
        original(tensor, *args)
        tensor[0] += mesh.coordinate[0]

    monkeypatch.setattr(collectives, "all_reduce", all_reduce)
    assert not check._holds("collectives", TRIALS["collectives"])
    printed = capsys.readouterr().out
    assert ("FAILED" in printed and "rank 1: AssertionError: all-reduce of" in printed) == (mesh.coordinate == (0,))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--folder", "nowhere"], "cannot write in 'nowhere'"),
        (["--machine", "."], "cannot write the file"),
        (["--machine", "nowhere/machine.json"], "cannot write the file"),
        (["--skip", "everything"], "invalid choice"),
        (["-n", "0"], "at least 1 rank"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(tmp_path, monkeypatch, capsys, options, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDWISE_TIMEOUT", "60")
    with pytest.raises(SystemExit) as stopped:
        main(["check", *options])
    assert stopped.value.code == 2 and words in capsys.readouterr().err
