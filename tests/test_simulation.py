import itertools
import math
import subprocess
import sys

import known
import pytest
import torch
from known import brownian, vector

import torch_pathint as tp
from torch_pathint.chain import Chain
from torch_pathint.model.model import Model
from torch_pathint.particles import rollout


@pytest.mark.parametrize("nu", [0.1, 1, 5])
def test_annihilation_matches_the_closed_form(nu):
    run = tp.simulate(known.a(nu), 100_000, dt=0.01, times=[0.5, 1], annihilate=True, seed=0)
    alive, z = run.log_weights == 0, math.exp(known.a_log_z(nu))
    assert (alive | (run.log_weights == -math.inf)).all()
    assert (alive[1] <= alive[0]).all()
    assert run.log_z.exp() == pytest.approx(alive[1].double().mean())
    assert abs(run.log_z.exp() - z) < 4 * math.sqrt(z * (1 - z) / 100_000)
    assert run.log_z_error == pytest.approx(math.sqrt((1 - z) / z / 100_000), rel=0.1)


def test_annihilation_needs_a_rate():
    with pytest.raises(ValueError, match="`potential` >= 0"):
        tp.simulate(tp.systems.harmonic(-1.0), 10, dt=0.1, annihilate=True)


def exact_chain_log_z(problem, dt, scheme):
    """log Z of a time-homogeneous chain in one dimension, by quadrature in place of sampling."""
    chain, x = Chain(Model(problem), dt, scheme), torch.linspace(-3, 3, 4001, dtype=torch.float64)
    xi = torch.linspace(-7, 7, 57, dtype=torch.float64)
    states, noises = (grid[..., None] for grid in torch.meshgrid(x, xi, indexing="ij"))
    moved, killed = chain.step(chain.times[0], states, noises)
    place = ((moved[..., 0] + 3) / 6 * 4000).clamp(0, 3999)
    weights, value = (-(xi**2) / 2).softmax(0) * (-killed).exp(), torch.ones_like(x)
    for _ in range(chain.grid.steps):
        value = (weights * value[place.long()].lerp(value[place.long() + 1], place.frac())).sum(1)
    return math.log(value[1333].lerp(value[1334], 1 / 3))


@pytest.mark.parametrize(("scheme", "order"), [("euler", 1), ("heun", 2)])
def test_weak_order(scheme, order):
    errors = [exact_chain_log_z(known.b(), dt, scheme) + 4.836587 for dt in (0.1, 0.05, 0.025)]
    for coarse, fine in itertools.pairwise(errors):
        assert math.log2(coarse / fine) == pytest.approx(order, abs=0.25)


SIGMA = vector(1.0, 0.5, 0.0, 2.0).view(2, 2)


@pytest.mark.parametrize(
    ("diffusion", "cov"),
    [
        (2.0, 4 * torch.eye(2)),
        ([1.0, 0.0], vector(1, 0).diag()),
        (SIGMA, SIGMA @ SIGMA.T),
        ([[1.0], [2.0]], vector(1, 2).outer(vector(1, 2))),
        (lambda t, x: SIGMA, SIGMA @ SIGMA.T),
        (lambda t, x: SIGMA + 0 * x[..., None], SIGMA @ SIGMA.T),
        (lambda t, x: vector(1, 2) + 0 * x, vector(1, 4).diag()),
        (lambda t, x: (2 * t).sqrt(), torch.eye(2)),
    ],
)
def test_diffusion_shapes_with_as_many_particles_as_coordinates(diffusion, cov):
    problem = tp.Problem(None, diffusion, torch.zeros(2, dtype=torch.float64), (0, 1))
    torch.testing.assert_close(tp.solve(problem, tp.Gaussian()).cov[-1], cov.double())
    ends = torch.cat([tp.simulate(problem, 2, dt=1, seed=seed).paths[-1] for seed in range(300)])
    assert ((ends.T.cov() - cov).abs() <= 4 * math.sqrt(2 / 600) * cov.max()).all()


def test_times_are_exact_and_in_the_order_given():
    run = tp.simulate(
        brownian(diffusion=0.0, drift=lambda t, x: 1.0), 3, dt=0.3, times=[0.7, 0, 0.25, 0.7]
    )
    torch.testing.assert_close(run.paths[:, 0, 0], run.times)
    assert run.times.tolist() == [0.7, 0, 0.25, 0.7]


def test_seeds():
    def ends(**options):
        return tp.simulate(known.b(), 5, dt=0.125, **options).paths[-1]

    state = torch.get_rng_state()
    assert torch.equal(ends(seed=1), ends(seed=1, times=[0.5, 2]))
    assert not torch.equal(ends(seed=1), ends(seed=2))
    assert torch.equal(state, torch.get_rng_state())
    draws = [(torch.manual_seed(seed), ends())[1] for seed in (3, 3, 4)]
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_compiled_path(monkeypatch):
    push = tp.Signal([0, 1], [0.0, 0.1])

    def run(rate, n=50_000):
        problem = known.g().replace(
            start=[1.0, 0.0], potential=lambda t, x: rate * x[..., 0] ** 2 + push(t)
        )
        return tp.simulate(problem, n, dt=0.0625, times=[2], seed=0, compile=True)

    compiled = run(1.0)
    assert compiled.compiled
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(2.0, n=30_001).log_z < compiled.log_z - 0.5
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(run(1.0).paths, compiled.paths, atol=1e-4, rtol=0)


def test_a_model_that_cannot_compile_still_runs():
    problem = brownian(drift=lambda t, x: -x if t < 0.5 else 0 * x)
    run = tp.simulate(problem, 50_000, dt=0.0625, times=[1], seed=0, compile=True)
    assert not run.compiled
    assert run.paths.var() == pytest.approx(
        (1 - math.exp(-1)) / 2 + 0.5, rel=4 * (2 / 50_000) ** 0.5
    )


def test_recomputed_steps_give_the_same_gradient_from_fewer_saved_tensors(monkeypatch):
    def gradient():
        rate, saved = torch.tensor(1.0, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(0) or x, lambda x: x):
            run = tp.simulate(
                known.b().replace(drift=lambda t, x: -rate * x), 50, dt=0.002, times=[2], seed=0
            )
        return torch.autograd.grad(run.log_z, rate)[0], len(saved)

    plain, many = gradient()
    monkeypatch.setattr(rollout, "CHECKPOINT_FROM", 0)
    recomputed, few = gradient()
    assert recomputed == plain
    assert few < many / 50


def test_memory_does_not_follow_the_steps():
    script = """
import resource, torch, torch_pathint as tp
problem = tp.Problem(tp.nn.LinearDrift([[-1.0]]), 1.0, [0.0], (0, 1))
for steps in (1000, 100_000):
    with torch.no_grad():
        tp.simulate(problem, 500, dt=1 / steps, scheme="euler", compile=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    short, long = map(int, done.stdout.split())
    assert long < 1.2 * short  # storing every step would add 200 MB
