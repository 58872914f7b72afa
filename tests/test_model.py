import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
from known import brownian, vector, watched

import torch_pathint as tp


def plane(**changes):
    return tp.Problem(None, 1.0, [0.0, 0.0], (0, 1)).replace(**changes)


def summed(t, x, y):
    return -((x - y) ** 2).sum(-1)


def half_missing(function):
    return tp.Observations([1], [[1, math.nan]], log_likelihood=function)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("needs `diffusion`", lambda: tp.Problem(start=[0.0], t_span=(0, 1))),
        ("`drift` must be None or a function", lambda: plane(drift=1.0)),
        ("`t_span` must be", lambda: plane(t_span=(1, 0))),
        ("`start` must be finite", lambda: plane(start=[math.nan, 0])),
        ("`start` must be an array", lambda: plane(start="zero")),
        ("`start_std` must not be negative", lambda: plane(start_std=-1)),
        ("`start_std`.*broadcast", lambda: plane(start_std=[1, 2, 3])),
        ("`bounds` must be a pair", lambda: plane(bounds=0)),
        ("outside `bounds`", lambda: tp.solve(plane(bounds=(1, 2)))),
        ("`diffusion` has shape", lambda: tp.solve(plane(diffusion=[1, 2, 3]))),
        ("`drift` returned shape", lambda: tp.solve(plane(drift=lambda t, x: x[..., 0]))),
        (r"`drift`.*x\[\.\.\., i\]", lambda: tp.solve(plane(drift=lambda t, x: x[:, 0]))),
        ("`potential` returned shape", lambda: tp.solve(plane(potential=lambda t, x: x**2))),
        ("`potential` returned shape", lambda: tp.solve(plane(potential=lambda t, x: x.sum()))),
        ("Raised by `terminal`", lambda: tp.solve(plane(terminal=lambda t, x: x.sum(-1)))),
        ("outside `t_span`", lambda: watched([2.0], [0.0], tf=1)),
        ("`values` has 1 rows", lambda: watched([1, 2], [0.0])),
        ("`values` holds an infinity", lambda: watched([1], [math.inf])),
        ("`times` must be finite", lambda: tp.Observations([math.nan], [0.0], std=1)),
        ("convert dates", lambda: tp.Observations(pd.date_range("2020", periods=1), [0], std=1)),
        ("exactly one of", lambda: tp.Observations([1], [0.0])),
        ("`std` must be finite", lambda: watched([1], [0.0], std=-1)),
        ("`std` has shape", lambda: watched([1, 2], [[0.0], [1.0]], std=[1, 2])),
        ("`cov` must be", lambda: tp.Observations([1], [[0, 0]], cov=[[1, 2], [2, 1]])),
        ("Give an `operator`", lambda: tp.solve(watched([1], [[0.0, 1.0]]))),
        ("one term per component", lambda: tp.solve(plane(observations=half_missing(summed)))),
        (
            "batch shapes",
            lambda: tp.solve(watched([1], torch.zeros(1, 3, 1)).replace(start=[[0]] * 2)),
        ),
        ("`times` has t = 2", lambda: tp.solve(plane(), times=[2])),
        ("`dt` must be a positive", lambda: tp.solve(plane(), dt=0)),
        ("`tol` must be a positive", lambda: tp.solve(plane(), tol=-1)),
        ("`scheme` must be one of", lambda: tp.solve(plane(), scheme="rk4")),
        ("in place", lambda: tp.solve(plane(drift=lambda t, x: x.neg_()))),
        ("`event` must be", lambda: plane(event=lambda x: x)),
        ("`method` must be", lambda: tp.solve(plane(), tp.Kalman)),
        ("`estimate` must be one of", lambda: tp.Gaussian("best")),
        ("`n` must be a whole number", lambda: tp.Particles(0)),
        ("needs a step `dt`", lambda: tp.simulate(plane(), 1)),
        (
            "whole steps",
            lambda: tp.solve(tp.Problem.from_step(lambda t, x: x, 1, 0, (0, 2)), times=0.5),
        ),
        (
            "out of autograd",
            lambda: tp.solve(
                plane(drift=lambda t, x: torch.tensor(x.detach().numpy())), tp.Kalman()
            ),
        ),
        (
            r"3e\+12 numbers.*`record`",
            lambda: tp.simulate(plane(), 10**8, dt=0.1, times=torch.rand(10**4)),
        ),
        ("time grid.*longer `dt`", lambda: tp.simulate(plane(), 1, dt=1e-12)),
    ],
)
def test_bad_input_is_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        torch.tensor,
        pd.Series,
        lambda v: pd.Series(v, dtype="Float64"),
        lambda v: pd.DataFrame({"y": pd.Series(v, dtype="Int64")}),
        lambda v: np.ma.masked_equal(np.nan_to_num(v, nan=-99), -99),
        lambda v: np.array(v[::-1], dtype=np.float32)[::-1],
        lambda v: [None if math.isnan(y) else y for y in v],
    ],
)
def test_data_as_people_bring_it(convert):
    problem = watched(pd.Series([3, 1, 2], index=[7, 8, 9]), convert([2.0, 1.0, math.nan]))
    assert tp.solve(problem).log_z == pytest.approx(-3.382261, abs=1e-6)


def test_each_value_keeps_its_own_std_through_sorting():
    mixed = watched([2, 3, 1], [1, math.nan, 0], std=[0.1, math.nan, 2])
    assert tp.solve(mixed).log_z == tp.solve(watched([1, 2], [0, 1], tf=3, std=[2, 0.1])).log_z


def test_batch_comes_from_the_values():
    post = tp.solve(watched([1, 2], vector(1, 1, 2, math.nan).view(2, 2, 1)))
    assert post.log_z[1] == pytest.approx(-1.515512, abs=1e-6)
    assert post.log_z[0] == tp.solve(watched([1, 2], [1, 2])).log_z


def test_likelihood_by_component_skips_gaps():
    seen = half_missing(lambda t, x, y: torch.distributions.Normal(x, 1.0).log_prob(y))
    assert tp.solve(plane(observations=seen)).log_z == pytest.approx(-1.515512, abs=1e-5)


def test_problem_is_a_module():
    drift, sigma = tp.nn.LinearDrift([[-1.0]]), torch.nn.Parameter(torch.ones(1))
    problem = watched([2_450_000.5], [1.0]).replace(
        drift=drift, diffusion=sigma, t_span=(2_450_000.25, 2_450_001)
    )
    changed = problem.replace(potential=tp.nn.QuadraticPotential())
    assert (
        {drift.matrix, drift.offset, sigma} == set(problem.parameters()) < set(changed.parameters())
    )
    single = copy.deepcopy(problem).float()
    assert tp.solve(single).log_z.dtype == torch.float32
    assert tp.solve(single).log_z.item() == pytest.approx(tp.solve(problem).log_z.item(), abs=1e-5)
    tp.solve(problem).log_z.backward()
    assert all(parameter.grad.abs() > 0 for parameter in problem.parameters())


def test_start_from_a_module():
    class Prior(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = torch.nn.Parameter(torch.zeros(2))

        def forward(self):
            return torch.distributions.MultivariateNormal(
                self.mean, torch.tensor([[2, 1.0], [1, 2]])
            )

    problem = plane(start=Prior(), terminal=lambda x: -x[..., 0] / 2)
    for method, error in ((tp.Kalman(), 1e-5), (tp.Particles(100_000), 0.04)):
        post = tp.solve(problem, method, seed=0)
        assert post.mean[0].tolist() == pytest.approx([1, 0.5], abs=error)
        assert torch.autograd.grad(post.log_z, problem.start.mean)[0].tolist() == pytest.approx(
            [0.5, 0]
        )


def test_start_that_is_not_gaussian():
    problem = brownian(terminal=lambda x: x).replace(start=torch.distributions.Uniform(0.0, 2.0))
    post = tp.solve(problem, seed=0)
    assert abs(post.log_z - 0.5 - math.log((1 - math.exp(-2)) / 2)) < 4 * post.log_z_error


def test_signal():
    times, values = [2.0, 0.0, 1.0], [[4.0], [0.0], [1.0]]
    held, joined = tp.Signal(times, values), tp.Signal(times, values, interpolation="linear")
    assert [held(t).item() for t in (-1, 0.5, 1, 3)] == [0, 0, 1, 4]
    assert [joined(t).item() for t in (-1, 0.5, 1.5, 3)] == [0, 0.5, 2.5, 4]
    for scheme in ("euler", "heun"):
        problem = brownian(
            2.5, drift=lambda t, x: held(t), potential=lambda t, x: held(t), diffusion=0
        )
        run = tp.simulate(problem, 1, dt=0.7, scheme=scheme)
        assert (run.paths[-1], run.log_z) == pytest.approx((3, -3))


def test_map_with_a_period_an_input_and_a_potential():
    inputs = vector(1, -2, 4)
    problem = tp.Problem.from_step(
        lambda t, x: x / 2 + inputs[round(float(t) / 0.1)],
        0.3,
        vector(0.0),
        (0, 0.3),
        dt=0.1,
        potential=lambda t, x: 5.0,
    )
    for method, error in ((None, 1e-9), (tp.Gaussian(), 1e-9), (tp.Particles(40_000), 0.01)):
        post = tp.solve(problem, method, seed=0)
        assert post.mean.flatten().tolist() == pytest.approx([0, 1, -1.5, 3.25], abs=error)
        assert post.std[2] == pytest.approx(0.3 * 1.25**0.5, abs=error)
        assert post.log_z == pytest.approx(-1.5)


class Growth(torch.nn.Module):
    def __init__(self, noise_type, sde_type):
        super().__init__()
        self.noise_type, self.sde_type = noise_type, sde_type
        self.mix = torch.nn.Parameter(torch.tensor([[0.5, 0.2], [0.0, 0.6]]))

    def f(self, t, y):
        return -t * y[:, [1, 0]] / 2

    def g(self, t, y):
        return {
            "diagonal": y * self.mix.diag(),
            "scalar": (y @ self.mix)[:, :, None],
            "additive": self.mix.expand(len(y), 2, 2),
            "general": y[:, None, :] * self.mix,
        }[self.noise_type]


@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "additive", "general"])
def test_from_torchsde_matches_torchsde(noise_type, sde_type):
    sde, n, start = Growth(noise_type, sde_type), 20_000, torch.tensor([1.0, 2.0])
    problem = tp.Problem.from_torchsde(sde, start, (0, 1))
    shape = (n, 1 if noise_type == "scalar" else 2)
    with torch.no_grad():
        theirs = torchsde.sdeint(
            sde,
            start.repeat(n, 1),
            [0.0, 1.0],
            torchsde.BrownianInterval(0.0, 1.0, shape, entropy=0),
            method="euler" if sde_type == "ito" else "heun",
            dt=0.005,
        )[-1]
        ours = tp.simulate(problem, n, dt=0.005, seed=0).paths[-1]
        mean = tp.solve(problem, tp.Gaussian(), dt=0.005).mean[-1]  # exact: the drift is linear
    assert list(problem.parameters()) == [sde.mix]
    for found in (ours.mean(0), mean):
        assert ((found - theirs.mean(0)).abs() < 4 * theirs.std(0) * (2 / n) ** 0.5).all()
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.06, atol=0)


@pytest.mark.parametrize("method", [None, tp.Gaussian(), tp.Particles(100)], ids=str)
def test_inference_mode(method):
    drift = tp.nn.LinearDrift([[0.0]])
    with torch.inference_mode():
        post = tp.solve(watched([1.0], [1.0]).replace(drift=drift), method, seed=0)
        assert post.mean[-1] == pytest.approx(0.5, abs=0.3)


@pytest.mark.parametrize("dt", [1, 0.1])
def test_a_map_reads_each_input_once(dt):
    signal = tp.Signal(torch.arange(100) * dt, np.arange(100))  # float32 times, so rounded
    problem = tp.Problem.from_step(lambda t, x: x + signal(t), 0, 0, (0, 100 * dt), dt=dt)
    assert tp.solve(problem).mean[-1] == pytest.approx(4950)


def test_mixture_start():
    law = torch.distributions
    prior = law.MixtureSameFamily(law.Categorical(vector(0.3, 0.7)), law.Normal(vector(-2, 2), 1))
    post = tp.solve(watched([1.0], [2.0]).replace(start=prior))
    assert post.log_z.exp() == pytest.approx(
        (0.3 * math.exp(-16 / 6) + 0.7) / (6 * math.pi) ** 0.5, rel=1e-3
    )


@pytest.mark.parametrize("method", [tp.Kalman(), tp.Gaussian()], ids=str)
def test_noise_that_changes_quickly(method):
    problem = brownian(10.0, diffusion=lambda t, x: (-100 * t).exp())
    assert tp.solve(problem, method).cov[-1] == pytest.approx(0.005, rel=0.01)


def test_recorded_indicator_of_a_gaussian():
    post = tp.solve(brownian(), times=[1], record=lambda t, x: x > 0.5)
    assert post.mean == pytest.approx(0.308538, abs=1e-3)
