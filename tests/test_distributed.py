"""Two real processes on loopback, started by `torchrun`."""

import subprocess
import sys
from pathlib import Path

import known
import pytest
import torch
from scipy import stats

import torch_pathint as tp

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]


def launch(job, folder, *rest):
    folder.mkdir(exist_ok=True)
    worker = [Path(__file__).with_name("worker.py"), job, folder, *rest]
    done = subprocess.run([*TORCHRUN, "--local-addr=127.0.0.1", *worker], capture_output=True)
    if done.returncode:
        raise ChildProcessError(done.stderr.decode())
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_shared_solves(tmp_path):
    first, second = launch("solves", tmp_path)
    (log_z, error, slope, mean), theirs = first["B"], second["B"]
    assert log_z == theirs[0] and abs(log_z + 4.836587) < 4 * error <= 0.08
    assert (slope + theirs[2]).item() / 2 == pytest.approx(3.285597, rel=0.03)
    assert not torch.equal(mean, theirs[3]) and torch.allclose(mean, theirs[3], atol=0.1)

    exact = tp.solve(known.a(), dt=0.1, scheme="euler", times=[1])
    for name in ("solve", "simulate"):
        values, errors = first[name].T
        assert torch.equal(first[name], second[name])
        ratios = (values - exact.log_z).exp()
        assert abs(ratios.mean() - 1) < 4 * ratios.std() / 10
        assert 0.001 < stats.chi2.cdf(99 * values.var() / errors.square().mean(), 99) < 0.999
    assert first["n"] == 600 and first["paths"].shape[1] == 300
    assert not torch.isin(first["paths"][-1], second["paths"][-1]).any()

    mean, error, std, draws, end = first["chains"]
    assert torch.equal(draws, second["chains"][3]) and draws.shape[2] == 16
    assert not torch.equal(draws[:, :, :8], draws[:, :, 8:])
    assert abs(mean - exact.mean) < 4 * error and error < 0.04 * std
    assert [mean.item(), end.item(), std.item()] == known.near(
        [draws.mean()] * 2 + [draws.std(correction=0)]
    )
    assert first["errors"] == second["errors"]
    assert "`potential` returned NaN" in first["errors"][0] and "different" in first["errors"][1]
    assert first["sparse"][0] == second["sparse"][0] == second["sparse"][1] != 0


def test_a_run_whose_process_is_killed_resumes_to_the_same_result(tmp_path):
    whole, broken = launch("long_jobs", tmp_path / "whole"), tmp_path / "broken"
    for job, counter, end in (("train", "step", 200), ("chains", "sweeps", 80)):
        with pytest.raises(ChildProcessError, match="SIGKILL"):
            launch("long_jobs", broken, job)
        assert 0 < torch.load(broken / job / "checkpoint.pt")[counter] < end
    for result in (whole[1], *launch("long_jobs", broken)):
        torch.testing.assert_close(result, whole[0], rtol=0, atol=0)
    assert whole[0]["u"].item() == pytest.approx(-2.284782, rel=0.05)
    assert len(list((tmp_path / "whole" / "log").iterdir())) == 1


def test_without_torchrun_the_option_changes_nothing():
    runs = [tp.simulate(known.a(), 9, dt=0.5, seed=0, distributed=flag) for flag in (False, True)]
    assert torch.equal(runs[0].paths, runs[1].paths)
