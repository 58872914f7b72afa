"""Tables, dates and times as people give them, and what a problem keeps of them."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions, nn

import torch_pathint as tp
from torch_pathint.model.start import Start

read = tp.Observations.from_frame
DAYS = pd.date_range("2021-04-10", periods=3)
TABLE = pd.DataFrame({"t": [1.0, 2, 3], "a": [1.0, 2, 3], "b": [4.0, 5, 6], "e": [0.1, 0.2, 0.3]})
DATED = TABLE.drop(columns="t").assign(date=DAYS)
ERRORS = pd.DataFrame({"a": TABLE.e, "b": 2.0})
LEVELS = TABLE.set_index("t").set_axis(
    pd.MultiIndex.from_arrays([list("yye"), list("aba")]), axis=1
)
LONG = pd.DataFrame({"plot": [1, 1, 2, 2], "t": [1.0, 2, 1, 2], "y": [0.5, 0.7, 0.1, 0.3]})


def walk(seen, **rest):
    return tp.Problem(None, 1.0, np.zeros(seen.table.shape[-1]), observations=seen, **rest)


def daily(frame=DATED, **options):
    return read(frame, "date", "a", **{"unit": "1D", "std": 1.0} | options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: read(TABLE, "t", ("a", "b"), std=["e", 2.0]),
        lambda: read(TABLE, "t", std={"b": 2.0, "a": "e"}),
        lambda: read(TABLE, "t", ["a", "b"], std=ERRORS[["b", "a"]][::-1]),
        lambda: read(TABLE, "t", ["a", "b"], std=ERRORS.add_suffix("_error")),
        lambda: read(
            TABLE.set_axis([7, 8, 9]), "t", ["a", "b"], std=ERRORS.set_index(TABLE.t)[::-1]
        ),
        lambda: read(TABLE.set_index(["e", "t"]), "t", std=ERRORS),
        lambda: read(TABLE.assign(**{"Unnamed: 4": np.nan}), "t", std=["e", 2]),
        lambda: read(LEVELS, std=[("e", "a"), 2.0]),
        lambda: read(TABLE.convert_dtypes(), "t", std=("e", 2)),
        lambda: tp.Observations(TABLE.t[::-1], TABLE[["a", "b"]], std=ERRORS[::-1]),
    ],
)
def test_errors_meet_their_values(make):
    seen = make()
    assert seen.times.tolist() == [1, 2, 3] and seen.values.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert seen.noise().tolist() == [[0.1, 2], [0.2, 2], [0.3, 2]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: read(TABLE, "t", "a", std=TABLE.e.to_numpy()),
        lambda: read(TABLE, "t", "a", std=TABLE.e[::-1]),
        lambda: read(LEVELS, values=("y", "a"), std=("e", "a")),
        lambda: tp.Observations(TABLE.t, TABLE.a, std=TABLE[["e"]][::-1]),
        lambda: tp.Observations([1, 2, 3], TABLE[["a"]], std=[0.1, 0.2, 0.3]),
    ],
)
def test_one_column_takes_an_error_for_each_row(make):
    assert make().noise().tolist() == [[0.1], [0.2], [0.3]]


def test_columns_are_matched_by_name():
    std = pd.Series({"b": 2.0, "a": 1.0})
    cov = pd.DataFrame([[0.5, 4], [1, 0.5]], ["b", "a"], ["a", "b"])
    assert read(TABLE, "t", ["a", "b"], std=std).noise()[0].tolist() == [1, 2]
    assert read(TABLE, "t", ["a", "b"], cov=cov).noise()[0].tolist() == [[1, 0.5], [0.5, 4]]
    online = tp.OnlineFilter(tp.Problem(None, 1.0, np.zeros(2), (0, 1)), std=std)
    assert online.update(1, TABLE.loc[0, ["a", "b"]]).mean.tolist() == pytest.approx([1 / 2, 4 / 5])
    assert tp.Signal(TABLE.t[::-1], TABLE.b)(1.0) == 4


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("lacks 'b'", lambda: read(TABLE, "t", ["a", "b"], std=pd.Series({"a": 1, "c": 2}))),
        ("lacks 2", lambda: read(TABLE, "t", "a", std=TABLE.e[:2])),
        (
            "'b_sd' where",
            lambda: read(TABLE, "t", ["a", "b"], std=ERRORS.add_suffix("_sd").iloc[:, ::-1]),
        ),
        ("3 entries", lambda: read(TABLE, "t", ["a", "b"], std=["e", 1, 2])),
        *(("`unit`", lambda u=u: daily(unit=u)) for u in ("MS", "1", "-1D", "1M", "0D", "P1M", 7)),
        ("`origin` must be a date", lambda: daily(origin=2021)),
        ("ambiguous", lambda: daily(origin="01/04/2021")),
        ("ambiguous", lambda: tp.predict(walk(daily()), ["12/04/2021", "13/04/2021"])),
        ("time zone", lambda: tp.predict(walk(daily()), DAYS.tz_localize("UTC"))),
        ("from_frame", lambda: tp.Observations(DAYS, TABLE.a, std=1)),
        ("time='date'", lambda: read(DATED, values="a", std=1)),
        (
            "time='when'",
            lambda: read(TABLE[["a"]].assign(when=DAYS.astype(str)), values="a", std=1),
        ),
        ("'plot'.*long table", lambda: read(LONG, "t", std=1)),
        ("'plot'.*long table", lambda: read(LONG.assign(t=[1, 4, 2, 3]), "t", std=1)),
        ("'plot'.*long table", lambda: read(LONG.set_index(["plot", "t"]), "t", std=1)),
        ("'SiteID'.*long table", lambda: read(TABLE.assign(SiteID=3), "t", std=1)),
        ("Did you mean 'A '", lambda: read(TABLE.rename(columns={"a": "A "}), "t", "a", std=1)),
        ("Did you mean 'e'", lambda: read(TABLE, "t", "a", std="E")),
        ("empty", lambda: read(TABLE[:0], "t", std=1)),
        ("MultiIndex", lambda: read(LONG.set_index(["plot", "t"]), std=1)),
        ("'<2' in row 1", lambda: read(TABLE.assign(a=["1", "<2", "3"]), "t", "a", std=1)),
        ("'Total' in row 2", lambda: read(TABLE.assign(t=["1", "2", "Total"]), "t", "a", std=1)),
        ("`sep`", lambda: read(pd.DataFrame({"t;a": ["1;2"]}), "t", "a", std=1)),
        ("no time", lambda: read(TABLE.assign(t=[1, None, 3]), "t", "a", std=1)),
        ("`start`.*real", lambda: tp.Problem(None, 1.0, torch.tensor([1j]), (0, 1))),
        ("`start`.*real", lambda: tp.Problem(None, 1.0, [1j], (0, 1))),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(cause, make):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


def test_replicated_counts_are_no_long_table():
    counts = pd.DataFrame({"t": [1, 1, 2, 2], "prey": [3, 5, 3, 6], "predators": [1, 2, 4, 7]})
    assert read(counts, "t", std=1).values.shape == (4, 2)


def test_an_empty_row_is_missing_data():
    padded = read(TABLE.reindex(range(5)), "t", "a", std="e")
    assert tp.solve(walk(padded)).log_z == tp.solve(walk(read(TABLE, "t", "a", std="e"))).log_z


@pytest.mark.parametrize(
    "dates",
    [
        ["2021-04-12", "13 April 2021"],
        pd.period_range("2021-04-12", periods=2),
        pd.Series(pd.date_range("2021-04-12", periods=2)),
        np.array(["2021-04-12", "2021-04-13"], "datetime64[D]"),
        [datetime.date(2021, 4, 12), datetime.datetime(2021, 4, 13)],
    ],
)
def test_output_times_may_be_dates(dates):
    seen = daily(DATED.assign(date=DAYS.date)).between("2021-04-10", "2021-04-12")
    assert seen.times.tolist() == [1, 2] and seen.clock.dates(2) == DAYS[2]
    assert tp.predict(walk(seen), dates, draws=2).times.tolist() == [2, 3]
    assert tp.solve(walk(seen, t_span=(0, 3)), times=dates).times.tolist() == [2, 3]


@pytest.mark.parametrize("first", ["2021-03-27", "2021-10-30"])
def test_days_are_whole_steps_across_a_change_of_the_clocks(first):
    days = pd.date_range(first, periods=4, tz="Europe/Amsterdam")
    seen = daily(DATED.assign(date=days[:3]))
    problem = tp.Problem.from_step(lambda t, x: 0.5 * x, 1.0, [0.0], None, observations=seen)
    assert tp.predict(problem, days, draws=2).times.tolist() == [0, 1, 2, 3]
    assert (seen.clock.dates([0, 1, 2, 3]) == days).all()


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + 60 * torch.arange(5.0),
        np.float32(1.7e9 + 3600 * np.arange(5)),
        pd.Series([1.7e9, 1.7e9 + 60, 1.7e9 + 1e6, 1.7e9 + 2e6], dtype="float32"),
        list(2_450_000 + 0.1 * torch.arange(5.0)),
        torch.linspace(100, 101, 9).bfloat16(),
        1_700_000_000 * 10**9 + 100 * torch.arange(5),
        [2**53, 2**53 + 1],
    ],
)
def test_times_that_rounding_has_spoilt_are_refused(times):
    zeros = np.zeros(len(times))
    for use in (
        lambda: tp.Observations(times, zeros, std=1),
        lambda: tp.Signal(times, zeros),
        lambda: tp.solve(tp.Problem(None, 1.0, [0.0], (0, 2e18)), times=times),
    ):
        with pytest.raises(ValueError, match="rounding"):
            use()


@pytest.mark.parametrize(
    "times",
    [
        torch.linspace(0, 100, 10_001),
        torch.cat([torch.arange(50) * 0.1, torch.arange(50) / 10]),
        2000 + torch.arange(24) / 12,
        2_450_000 + torch.arange(5.0),
        1.7e9 + 86_400 * torch.arange(5.0),
        1_700_000_000 * 10**9 + 1 + 10**9 * torch.arange(5),
    ],
)
def test_times_that_survive_rounding_are_accepted(times):
    assert torch.equal(tp.Observations(times, np.zeros(len(times)), std=1).times, times.double())


def test_a_problem_copies_its_data_and_follows_its_parameters():
    times, values, std = (torch.tensor([1.0, 2.0], dtype=torch.float64) for _ in range(3))
    learned = nn.Parameter(std.clone())
    fixed, follows = (walk(tp.Observations(times, values, std=s)) for s in (std, learned))
    before = tp.solve(fixed).log_z
    for data in (times, values, std):
        data.mul_(0.9)
    assert tp.solve(fixed).log_z == before == tp.solve(follows).log_z
    learned.data.mul_(2)
    assert (
        tp.solve(follows).log_z == tp.solve(walk(tp.Observations([1, 2], [1, 2], std=[2, 4]))).log_z
    )


def test_a_widened_problem_follows_its_parameters_or_refuses_them():
    drift = tp.nn.LinearDrift([[-1.0]])
    wide = tp.coloured_noise(tp.Problem(drift, 1.0, [1.0], (0, 1)), 0.5)
    for weight in drift.parameters():
        weight.data.zero_()
    assert tp.solve(wide, times=[1]).mean[0, 0].item() == pytest.approx(1)
    learned = distributions.Normal(nn.Parameter(torch.zeros(1)), torch.ones(1))
    with pytest.raises(TypeError, match="`start` is read once"):
        tp.coloured_noise(tp.Problem(None, 1.0, learned, (0, 1)), 0.5)


@pytest.mark.parametrize(
    "start",
    [
        lambda a: (a, None),
        lambda a: (torch.zeros(1), a),
        lambda a: (distributions.MultivariateNormal(a, torch.eye(1)), None),
        lambda a: (distributions.Laplace(a, torch.ones(1)), None),
        lambda a: (distributions.LogNormal(a, torch.ones(1)), None),
    ],
)
def test_a_start_keeps_its_values_and_their_gradient(start):
    a = torch.ones(1, requires_grad=True)
    given = start(a)
    kept = Start(*given)
    before = kept.sample((4, 1), 0)[0]
    with torch.no_grad():
        a.add_(1)
    assert torch.equal(after := kept.sample((4, 1), 0)[0], before)
    assert not torch.equal(Start(*given).sample((4, 1), 0)[0], before)
    assert torch.autograd.grad(after.sum(), a)[0] != 0


def test_times_that_require_a_gradient_are_named():
    end, when = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0], requires_grad=True)
    problem = walk(tp.Observations(when, [0.0], std=1), t_span=(0, end))

    def named(problem):
        return {name: [id(t) for t in found] for name, found in problem.fixed.items()}

    both = {"t_span": [id(end)], "observations.times": [id(when)]}
    assert named(problem) == named(problem.replace(diffusion=2.0)) == both
    assert named(tp.coloured_noise(problem, 1.0)) == both
    assert named(problem.replace(t_span=(0, 3), observations=None)) == {}
    task = tp.ControlProblem(drift=None, actuation=1.0, start=[0.0], t_span=(0, end))
    assert named(task.replace(temperature=2.0).problem) == {"t_span": [id(end)]}
