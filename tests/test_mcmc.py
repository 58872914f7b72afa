import math
import warnings

import arviz
import known
import pytest
import torch
from known import brownian, vector
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_conformance import CASES

import torch_pathint as tp
from torch_pathint.mcmc import HMC, Cluster, Metropolis, run
from torch_pathint.numerics.convergence import effective_size, r_hat


def agree(post, exact, slack=0.0):
    assert post.reliable.all()
    assert ((post.mean - exact.mean).abs() <= 4 * post.mean_error + slack + 1e-9).all()
    spread = 5 * exact.std / post.diagnostics["ess"].min().sqrt()
    assert ((post.std - exact.std).abs() <= spread + slack + 1e-9).all()


@pytest.mark.parametrize(
    ("memory", "apart", "levels"), [(0, 0, 0), (0.9, 0, 0), (-0.4, 0, 3), (0.7, 1, 0)]
)
def test_diagnostics_match_arviz(memory, apart, levels):
    draws = torch.randn(301, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for k in range(1, len(draws)):
        draws[k] += memory * draws[k - 1]
    draws[:, 0] += apart
    draws = (draws * levels).round() if levels else draws
    assert r_hat(draws) == pytest.approx(arviz.rhat(draws.T.numpy()), rel=1e-6)
    assert effective_size(draws) == pytest.approx(
        arviz.ess(draws.T.numpy(), method="mean"), rel=0.01
    )


def test_default_on_the_observed_double_well():
    options = {"dt": 0.02, "scheme": "euler", "times": [1, 2, 3.5, 6.5, 7.5, 8], "seed": 0}
    post = tp.solve(known.c(), tp.PathMCMC(draws=300), **options)
    agree(post, tp.solve(known.c(), tp.Grid(), **options))
    assert post.log_z is None and (post.mean_error < 0.03 * post.std).all()


def test_default_on_the_lattice():
    observables = {name: function for name, (function, *_) in known.K_MOMENTS.items()}
    method = tp.PathMCMC(chains=128, draws=150, warmup=20, observables=observables)
    post = tp.solve(known.k(), method, dt=0.05, times=[5], seed=0)
    for name, (_, mean, error) in known.K_MOMENTS.items():
        found = post.observables[name]
        assert abs(found.mean - mean) < 4 * math.hypot(found.error, error) < 0.1
    assert "phi^2 = 0.64" in str(post)


@pytest.mark.parametrize("label", ["B", "D", "F", "terminal wall", "event at the end"])
def test_known_moments_in_continuous_time(label):
    case = CASES[label]
    post = tp.solve(case.problem(), tp.PathMCMC(), times=list(case.moments), tol=0.04, seed=0)
    for k, (mean, sd) in enumerate(case.moments.values()):
        assert abs(post.mean[k, 0] - mean) <= 4 * post.mean_error[k, 0] + 1e-6
        assert sd is None or abs(post.std[k, 0] - sd) <= 0.12 * sd


def test_degenerate_noise_and_a_batch():
    problem = known.g().replace(
        drift=lambda t, x: x.flip(-1) * vector(1, -1), start_std=vector(0, 0.5)
    )
    problem = problem.replace(start=vector(1, 0, -2, 1).view(2, 2))
    options = {"dt": 0.1, "scheme": "euler", "times": [0, 1, 2], "seed": 0}
    post, exact = tp.solve(problem, tp.PathMCMC(draws=150), **options), tp.solve(problem, **options)
    agree(post, exact)
    torch.testing.assert_close(post.cov, exact.cov, atol=0.015, rtol=0.08)
    assert post.sample(7).shape == (3, 7, 2, 2) and HMC("noise") in post.method.kernel
    with pytest.raises(tp.UnsupportedProblemError, match='HMC\\("noise"\\)'):
        tp.solve(problem, tp.PathMCMC(Metropolis()), dt=0.1)


def test_a_lattice_held_to_a_final_state():
    drift = tp.nn.LatticeDrift(lambda x: -x / 2, [1.0, -2.0, 1.0], (6,))
    end = tp.Observations([2.0], vector(2, 1, 0, 0, -1, 3)[None], std=0)
    problem = tp.Problem(drift, 1.0, torch.zeros(6).double(), (0, 2), observations=end)
    options = {"dt": 0.05, "scheme": "euler", "times": [1, 1.9, 2], "seed": 0}
    agree(tp.solve(problem, tp.PathMCMC(draws=100), **options), tp.solve(problem, **options), 1e-6)


def test_a_one_site_lattice_is_the_double_well():
    rest = {"start": vector(1.0), "t_span": (0, 4), "terminal": lambda x: 2 * (x[..., 0] + 1) ** 2}
    options = {"dt": 0.1, "scheme": "euler", "times": [1, 2, 3], "seed": 0}
    method = tp.PathMCMC([Metropolis(), HMC(), Cluster()], draws=300)
    post = tp.solve(tp.systems.phi4((1,), 1.0, 1.0, noise=0.245, **rest), method, **options)
    agree(post, tp.solve(tp.systems.double_well(**rest), tp.Grid(), **options))


def test_chains_that_have_not_mixed_give_no_error_bar():
    well = tp.systems.double_well(4.0, 4.0, diffusion=0.5, start=[0.0], t_span=(0, 3))
    seen = {"end": lambda x: x[-1, :, 0]}
    with pytest.warns(tp.ReliabilityWarning, match="not converged"):
        post = tp.solve(
            well, tp.PathMCMC(Metropolis(), draws=100, observables=seen), dt=0.05, seed=0
        )
    assert not post.reliable and "NOT RELIABLE" in str(post)
    assert post.mean_error.isinf().all() and post.observables["end"].error.isinf()


def test_error_bars_are_true():
    problem, options = known.b(), {"dt": 0.1, "scheme": "euler", "times": [1, 2]}
    batch = problem.replace(start=problem.start.expand(60, 1))
    post = tp.solve(batch, tp.PathMCMC(chains=8, draws=400), seed=0, **options)
    z = (post.mean - tp.solve(problem, tp.Grid(), **options).mean[:, None]) / post.mean_error
    assert 0.6 < z.square().mean().sqrt() < 1.25


def test_export_has_the_chains(capsys):
    method = tp.PathMCMC(chains=4, draws=300)
    post = tp.solve(known.a(), method, dt=0.1, times=[1], record=lambda t, x: x.exp(), seed=0)
    assert dict(post.to_xarray().x.sizes) == {"chain": 4, "draw": 300, "time": 1, "state": 1}
    assert arviz.ess(post.to_xarray()[["x"]]).x.item() > 200
    assert post.plot().axes and tp.compare(known.a(), [method], dt=0.1, seed=0)
    assert "none" in capsys.readouterr().out


@pytest.mark.parametrize("kernel", [None, HMC("noise"), [HMC(steps=1, refresh=0.2), Metropolis()]])
def test_an_interrupted_run_resumes_to_the_same_draws(tmp_path, monkeypatch, kernel):
    monkeypatch.setattr(run, "_SAVE_WORK", 5e6)
    calls = []

    def fragile(x):
        if len(calls.append(0) or calls) == 30:
            raise KeyboardInterrupt
        return x[-1]

    def solve(problem=None, seed=None, **folders):
        method = tp.PathMCMC(kernel, 8, 50, 20, {"end": fragile}, **folders)
        with warnings.catch_warnings(action="ignore", category=tp.ReliabilityWarning):
            return tp.solve(problem or known.b(), method, dt=0.25, seed=seed)

    with pytest.raises(KeyboardInterrupt):
        solve(seed=3, checkpoint_dir=tmp_path)
    assert 20 < torch.load(tmp_path / "checkpoint.pt")["sweeps"] < 50
    resumed, whole = solve(checkpoint_dir=tmp_path), solve(seed=3, log_dir=tmp_path)
    assert torch.equal(resumed.draws, whole.draws) and torch.equal(resumed.std, whole.std)
    events = EventAccumulator(str(tmp_path)).Reload()
    logged = [event.value for event in events.Scalars("observables/end")]
    assert logged == pytest.approx(whole.observables["end"].draws.mean((1, 2)).tolist(), abs=1e-6)
    assert events.Scalars("r_hat")[-1].value == pytest.approx(float(whole.diagnostics["r_hat"]))

    stored = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(tp.CheckpointError, match="another problem"):
        solve(known.b(nu=0.51), checkpoint_dir=tmp_path)
    assert (tmp_path / "checkpoint.pt").read_bytes() == stored


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: tp.solve(brownian(potential=lambda t, x: x.sqrt()), tp.PathMCMC()),
            "`potential`.* t = ",
        ),
        (
            lambda: tp.solve(brownian(drift=lambda t, x: x.sqrt()), tp.PathMCMC(), dt=0.1),
            "`drift`.* t = ",
        ),
        (lambda: tp.solve(brownian(terminal=lambda x: math.inf), tp.PathMCMC()), "above zero"),
        (lambda: tp.solve(known.k(), tp.PathMCMC(chains=10**6), dt=0.05), "the limit is"),
        (lambda: tp.solve(known.a(), tp.PathMCMC(observables={"x": torch.sum})), "observable 'x'"),
        (lambda: tp.PathMCMC(HMC), "instances such as"),
        (lambda: HMC("euler"), "`mass` must be one of"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, tp.ExtinctionError), match=message):
        call()


def test_the_checkpoint_of_a_mirror_image_is_refused(tmp_path):
    method = tp.PathMCMC(draws=150, checkpoint_dir=tmp_path)
    tp.solve(known.watched([1.0], [2.0], std=0), method, dt=0.1, seed=0)
    with pytest.raises(tp.CheckpointError, match="another problem"):
        tp.solve(known.watched([1.0], [-2.0], std=0), method, dt=0.1, seed=0)
