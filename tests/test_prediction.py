"""Forecasts, residuals, online filtering, frames, and dynamics with memory."""

import gc
import math

import known
import numpy as np
import pandas as pd
import pytest
import torch
from known import near, vector
from statsmodels.tsa.statespace.structural import UnobservedComponents

import torch_pathint as tp


def test_nile_forecasts_and_residuals_match_statsmodels():
    problem = known.h()
    model = UnobservedComponents(problem.observations.values.numpy(), "llevel")
    model.ssm.initialize_known(np.zeros(1), np.full((1, 1), 1e7))
    peer = model.filter([15099, 1469.1])
    found, forecast = tp.predict(problem, [1971, 1975], seed=0), peer.get_forecast(5)
    assert found.observed.mean.flatten().tolist() == pytest.approx(forecast.predicted_mean[::4])
    assert found.observed.std.flatten().tolist() == pytest.approx(forecast.se_mean[::4])
    ends = torch.cat([found.observed.low, found.observed.high], 1).numpy()
    assert abs(ends - forecast.conf_int()[::4]).max() < 4 * 0.043 * forecast.se_mean[4]
    assert tp.residuals(problem).flatten().tolist() == pytest.approx(
        peer.standardized_forecasts_error[0], abs=1e-4
    )


def test_intervals_follow_a_law_that_is_not_normal():
    problem = tp.Problem(None, lambda t, x: 0.5 * x, vector(1.0), (0, 0.1), bounds=(0, None))
    found = tp.predict(problem, [1.0], level=0.9, seed=0)
    exact = [math.exp(-0.125 + 0.5 * z) for z in (-1.64485, 1.64485)]
    assert [found.low.item(), found.high.item()] == pytest.approx(exact, rel=0.1)


def test_residuals_keep_the_rows_as_given():
    found = tp.residuals(known.watched([3, 2, 1], [2.0, math.nan, 1.0])).flatten()
    assert found.tolist() == pytest.approx(
        [1.5 / 3.5**0.5, math.nan, 0.5**0.5], nan_ok=True, abs=1e-5
    )


def test_residuals_at_large_times():
    seen = tp.Observations(1.7e9 + np.array([0, 0.0625]), [0.0, 1.0], std=1.0)
    found = tp.residuals(tp.Problem(None, 4.0, vector(0.0), observations=seen))
    assert found.flatten().tolist() == pytest.approx([0, 0.5**0.5], abs=1e-4)


def test_residuals_of_a_map_with_an_operator():
    seen = tp.Observations([1, 2], [6.0, 0.0], std=0, operator=lambda t, x: 2 * x)
    problem = tp.Problem.from_step(lambda t, x: x / 2, 1.0, vector(4.0), (0, 2), observations=seen)
    assert tp.residuals(problem).flatten().tolist() == pytest.approx([1, -1.5], abs=1e-4)


def fed(problem, method=None, **errors):
    online, seen = problem.replace(observations=None), problem.observations
    online = tp.OnlineFilter(online, method, seed=0, **errors)
    for t, y in zip(seen.times, seen.values, strict=True):
        online.update(t, y)
    return online


def test_online_nile():
    online = fed(known.h(), std=15099**0.5)
    found = online.log_z.item(), online.mean.item(), online.cov.item()
    assert found == pytest.approx((-641.585578, 798.3703, 4032.158), rel=1e-6)
    assert online.forecast(1972).cov.item() == pytest.approx(4032.158 + 2 * 1469.1)
    assert online.t == 1970


def test_online_counts():
    problem = known.f()
    online = fed(problem, log_likelihood=problem.observations.log_likelihood)
    assert abs(online.log_z + 13.843268) < 4 * online.log_z_error + 0.02
    assert online.mean.item() == pytest.approx(tp.solve(problem).mean[-1].item(), abs=0.015)


@pytest.mark.parametrize("method", [tp.MomentClosure(), tp.Kalman(), tp.Ensemble(4000)], ids=str)
def test_online_follows_the_batch_filter(method):
    seen = tp.Observations([0.5, 1.2, 2], [-0.8, -1.1, -0.6], std=0.3)
    problem = tp.systems.double_well(diffusion=0.4, start=vector(-1.0), observations=seen)
    online, post = fed(problem, method, std=0.3), tp.solve(problem, method, seed=0)
    found = [online.log_z.item(), online.mean.item(), online.std.item()]
    assert found == near([post.log_z, post.mean[-1, 0], post.std[-1, 0]], abs=0.04)


def test_an_empty_first_update_does_not_settle_the_method():
    errors = {"std": 0.2, "operator": lambda t, x: x**2}
    online = tp.OnlineFilter(known.brownian(), seed=0, **errors).update(0.5).update(1.0, 1.0)
    exact = tp.solve(known.watched([1.0], [1.0], **errors))
    assert abs(online.log_z - exact.log_z) < 4 * online.log_z_error


def test_online_memory_is_constant():
    rate = torch.ones((), requires_grad=True)
    problem = known.brownian(drift=lambda t, x: -rate * x.tanh())
    online, counts = tp.OnlineFilter(problem, tp.Particles(200), std=2.0, seed=0, dt=0.5), []
    for t in range(1, 21):
        online.update(t, 0.0)
        if t % 10 == 0:
            gc.collect()
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    assert counts[1] <= counts[0]


def test_a_refused_update_changes_nothing():
    online = tp.OnlineFilter(known.brownian(), std=1.0).update(1.0, 1.0)
    for arguments, message in (((0.5, 1.0), "before the time"), ((2, [1, 2]), "components")):
        with pytest.raises(ValueError, match=message):
            online.update(*arguments)
    assert online.update(2.0, math.nan).update(3.0, 2.0).log_z == pytest.approx(-3.382261)


FRAME = pd.DataFrame(
    {
        "day": pd.to_datetime(["2020-03-06 00:00", "2020-03-01 02:24", "2020-03-01 04:48"]),
        "y": pd.array([3, 0, 1], dtype="Int64"),
        "error": 1.0,
    }
)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.assign(day=frame.day.astype("datetime64[s]")),
        lambda frame: pd.concat([frame, frame[:1].assign(y=pd.NA, error=math.nan)]),
    ],
)
def test_frames_with_dates(change):
    seen = tp.Observations.from_frame(
        change(FRAME), "day", unit="D", origin="2020-03-01", std="error"
    )
    assert tp.solve(known.brownian(5, observations=seen)).log_z == pytest.approx(-4.880701)
    assert seen.clock("2020-03-03 12:00") == 2.5
    assert seen.clock.dates([2.5])[0] == pd.Timestamp("2020-03-03 12:00")


def test_a_change_of_the_clocks_is_no_gap():
    days = pd.date_range("2021-03-27", periods=3, tz="Europe/Amsterdam")
    seen = tp.Observations.from_frame(pd.Series([1, 2, 3], days), unit="1h", std=1)
    assert seen.times.tolist() == [0, 24, 47]
    problem = tp.coloured_noise(tp.Problem(None, 1.0, [0.0], observations=seen), 1.0)
    assert tp.predict(problem, ["2021-03-30"], draws=2).times.tolist() == [71]


def test_ambiguous_frames_are_refused():
    with pytest.raises(ValueError, match="need a `unit`"):
        tp.Observations.from_frame(FRAME, "day", "y", std=1)
    with pytest.raises(TypeError, match="to_datetime"):
        tp.Observations.from_frame(FRAME.astype(str), "day", "y", std=1)


def test_coloured_noise_has_taylors_dispersion():
    problem = tp.coloured_noise(known.watched([2.0], [1.0]).replace(diffusion=1.5), 0.7)
    variance = 1.5**2 * (2 - 0.7 * (1 - math.exp(-2 / 0.7))) + 1
    exact = -(1 / variance + math.log(2 * math.pi * variance)) / 2
    assert tp.solve(problem).log_z == pytest.approx(exact, abs=1e-6)


def test_memory_makes_a_damped_oscillator():
    """x' = -5 integral exp(-2 s) x(t - s) ds is x'' + 2 x' + 5 x = 0."""
    post = tp.solve(tp.memory_kernel(known.brownian(start=1.0), [-5.0], [2.0]), times=[1.0])
    s = torch.linspace(0, 1, 2001, dtype=torch.float64)
    response = (-s).exp() * ((2 * s).cos() + (2 * s).sin() / 2)
    assert post.mean[0, 0] == near(response[-1], abs=1e-6)
    assert post.cov[0, 0, 0] == near(torch.trapezoid(response**2, s), abs=1e-6)
