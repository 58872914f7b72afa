"""`Kalman` where float64 covariances fail, against the textbook recursions in 150 digits."""

import math
from dataclasses import dataclass, replace

import mpmath
import pretend
import pytest
import torch
from known import vector

import torch_pathint as tp

mp = mpmath.mp.clone()
mp.dps = 150
NAN = math.nan


def exact(values):
    return mp.matrix(values.tolist())


def rounded(matrices):
    return torch.tensor([[float(v) for v in m] for m in matrices], dtype=torch.float64)


@dataclass
class Truth:
    """log Z, and `(mean, cov)` at each time."""

    log_z: mpmath.mpf
    filtered: list
    smoothed: list


def textbook(move, look, mean, cov, values, variance, smooth=True):
    """The extended filter and Rauch's smoother, with `values` from t = 0.

    `move(x)` is the next mean, its Jacobian and the noise; `look(x)` is a mean and its Jacobian.
    """
    log_z, filtered, forecasts = 0, [], []
    for t, y in enumerate(values.tolist()):
        if t:
            mean, jacobian, noise = move(mean)
            cov = (cross := jacobian * cov) * jacobian.T + noise
            forecasts.append((mean, cov, cross))
        (level, operator), about = look(mean), mean
        for j in (j for j in range(len(y)) if not math.isnan(y[j])):
            row = operator[j, :]
            surprise = y[j] - level[j] - (row * (mean - about))[0]
            spread = (row * (cross := cov * row.T))[0] + variance
            log_z -= (surprise**2 / spread + mp.log(2 * mp.pi * spread)) / 2
            mean, cov = mean + cross * surprise / spread, cov - cross * cross.T / spread
        filtered.append((mean, cov))
    smoothed = filtered[-1:]
    for (m, c), (ahead, spread, cross) in zip(
        filtered[-2::-1] * smooth, forecasts[::-1], strict=False
    ):
        gain = cross.T * spread**-1
        mean, cov = m + gain * (mean - ahead), c + gain * (cov - spread) * gain.T
        smoothed.insert(0, (mean, cov))
    return Truth(log_z, filtered, smoothed)


@dataclass
class Linear:
    """x' = matrix x + noise, or dx = matrix x dt + noise if `continuous`; `operator` x is seen."""

    matrix: torch.Tensor
    sigma: torch.Tensor
    operator: torch.Tensor
    values: torch.Tensor
    std: float
    width: float
    continuous: bool = False

    def problem(self, dtype=torch.float64):
        matrix, operator = self.matrix.to(dtype), self.operator.to(dtype)
        seen = tp.Observations(
            range(len(self.values)), self.values, std=self.std, operator=lambda t, x: x @ operator.T
        )
        return (tp.Problem if self.continuous else tp.Problem.from_step)(
            lambda t, x: x @ matrix.T,
            self.sigma,
            torch.zeros(len(matrix), dtype=dtype),
            (0, len(self.values) - 1),
            start_std=self.width,
            observations=seen,
        )

    def truth(self, smooth=True, stretch=1):
        """With the noise of the steps multiplied by `stretch`."""
        a, h, d = exact(self.matrix), exact(self.operator), len(self.matrix)
        noise = (mp.diag(self.sigma.tolist()) * stretch) ** 2
        if self.continuous:
            block = mp.zeros(2 * d)
            block[:d, :d], block[:d, d:], block[d:, d:] = -a, noise, a.T
            flow = mp.expm(block)
            a, noise = flow[d:, d:].T, flow[d:, d:].T * flow[:d, d:]
        return textbook(
            lambda x: (a * x, a, noise),
            lambda x: (h * x, h),
            mp.zeros(d, 1),
            mp.eye(d) * mp.mpf(self.width) ** 2,
            self.values,
            mp.mpf(self.std) ** 2,
            smooth,
        )


def table(rows):
    return torch.tensor(rows, dtype=torch.float64)


def draws(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def seasonal(width, count=6):
    """A level, a slope and a quarterly season."""
    matrix = torch.block_diag(table([[1, 1], [0, 1]]), table([[-1, -1, -1], [1, 0, 0], [0, 1, 0]]))
    values = vector(5.754, 5.759, 5.750, 5.748, 5.757, 5.762)
    if count > 6:
        values = values[:4].repeat(count)[:count] + 1e-3 * draws(count).cumsum(0)
    sigma = vector(1e-3, 1e-4, 1e-4, 0, 0)
    return Linear(matrix, sigma, table([[1, 0, 1, 0, 0]]), values[:, None], 1e-3, width)


def gappy(width):
    """Two sensors of the seasonal model, each with gaps."""
    values = seasonal(width, 12).values + 1e-4 * draws(12, 2, seed=1)
    values[[0, 3, 3, 7], [1, 0, 1, 0]] = NAN
    return replace(seasonal(width), operator=table([[1, 0, 1, 0, 0]] * 2), values=values, std=1e-4)


def hidden(width):
    """Two walks of which only a sum is seen, so that one direction stays wide."""
    values = 40 + 1e-4 * draws(14, 1).cumsum(0)
    return Linear(
        torch.eye(2).double(), vector(1e-4, 2e-4), table([[1, 0.75]]), values, 1e-4, width
    )


def spring(width):
    """An oscillator on a drifting base, in continuous time."""
    matrix = table([[0, 1, 0], [-0.5, -0.125, 0], [0, 0, 0]])
    values = 3 + 1e-4 * draws(12, 1)
    return Linear(matrix, vector(0, 1e-4, 1e-4), table([[1, 0, 1]]), values, 1e-4, width, True)


def sharp(width):
    return replace(seasonal(width, 12), std=0.0)


def late(width):
    model = seasonal(width, 20)
    model.values[:3] = NAN
    return model


MODELS = [seasonal, gappy, hidden, spring, sharp, late]


def assert_moments(mean, cov, laws, error=1e-5):
    """To within a share of the true standard deviations."""
    means, covs = map(rounded, zip(*laws, strict=True))
    covs = covs.view_as(cov)
    sd = covs.diagonal(dim1=1, dim2=2).abs().sqrt()
    assert ((mean - means) / sd).abs().max() < error
    assert ((cov - covs) / (sd[:, None] * sd[..., None])).abs().max() < error


def assert_log_z(post, truth, error=1e-7):
    """It is right, and its error bar is neither false nor idle."""
    miss = abs(post.log_z.item() - truth.log_z)
    assert post.reliable and miss < error
    assert miss < 3 * post.log_z_error.item() < 100 * error


def test_the_seasonal_model():
    assert tp.solve(seasonal(1e3).problem()).log_z == pytest.approx(-36.8214, abs=1e-4)


@pytest.mark.parametrize("width", [1.0, 1e3, 1e6])
@pytest.mark.parametrize("build", MODELS)
def test_log_z_filter_and_smoother(build, width):
    model = build(width)
    post, truth = tp.solve(model.problem(), times=range(len(model.values))), model.truth()
    assert_log_z(post, truth)
    assert_moments(post.filtered.mean, post.filtered.cov, truth.filtered)
    assert_moments(post.mean, post.cov, truth.smoothed)


def test_a_start_of_1e12_is_right_or_says_that_it_is_not():
    assert_log_z(tp.solve(seasonal(1e12).problem()), seasonal(1e12).truth(False))
    with pytest.warns(tp.ReliabilityWarning, match="Rounding"):
        post = tp.solve(hidden(1e12).problem())
    assert not post.reliable
    assert abs(post.log_z.item() - hidden(1e12).truth(False).log_z) < 3 * post.log_z_error.item()


@pytest.mark.parametrize("build", [seasonal, gappy, hidden, spring, sharp])
def test_two_derivatives(build):
    model, stretch, h = build(1e6), vector(1.0).requires_grad_(), mp.mpf(10) ** -20
    log_z = tp.solve(replace(model, sigma=model.sigma * stretch).problem()).log_z
    (slope,) = torch.autograd.grad(log_z, stretch, create_graph=True)
    low, middle, high = (model.truth(False, 1 + k * h).log_z for k in (-1, 0, 1))
    assert slope.item() == pytest.approx(float((high - low) / (2 * h)), rel=1e-8)
    curvature = torch.autograd.grad(slope, stretch)[0].item()
    assert curvature == pytest.approx(float((high - 2 * middle + low) / h**2), rel=1e-6)


@pytest.mark.parametrize("build", [seasonal, hidden])
def test_draws_have_the_smoothers_law(build):
    model, n = build(1e6), 4000
    paths = tp.solve(model.problem(), times=range(len(model.values))).sample(n, seed=0)
    for x, (mean, cov) in zip(paths, model.truth().smoothed, strict=True):
        for row in (model.operator[0], torch.ones(len(mean)).double()):
            h = exact(row).T
            z = (x @ row - float((h * mean)[0])) / float((h * cov * h.T)[0]) ** 0.5
            assert abs(z.mean()) < 4 / n**0.5 and abs(z.std() - 1) < 3 / n**0.5


def test_a_long_series():
    model = seasonal(1e6, 300)
    post, truth = tp.solve(model.problem(), times=[0, 2, 299]), model.truth(False)
    assert_log_z(post, truth)
    assert_moments(post.filtered.mean, post.filtered.cov, [truth.filtered[t] for t in (0, 2, 299)])


@pytest.mark.parametrize("count", [6, 30])
def test_a_batch_of_wide_and_narrow_starts(count):
    models = [seasonal(width, count) for width in (1e-2, 1e6)]
    models[0].values += 1
    both = replace(
        models[0],
        values=torch.stack([model.values for model in models], 1),
        width=table([[1e-2], [1e6]]),
    )
    post = tp.solve(both.problem(), times=range(count))
    for k, model in enumerate(models):
        truth = model.truth()
        assert post.log_z[k].item() == pytest.approx(float(truth.log_z), abs=1e-7)
        assert_moments(post.mean[:, k], post.cov[:, k], truth.smoothed)


def test_a_regression_whose_operator_changes_with_time():
    values, h = 1e3 + 1e-4 * draws(9, 1), [mp.matrix([[1, t, t * t]]) for t in range(9)]
    seen = tp.Observations(
        range(9),
        values,
        std=1e-4,
        operator=lambda t, x: x[..., 0] + t * x[..., 1] + t**2 * x[..., 2],
    )
    problem = tp.Problem(None, 0.0, vector(0, 0, 0), (0, 8), start_std=1e6, observations=seen)
    truth = textbook(
        lambda x: (x, mp.eye(3), mp.zeros(3)),
        lambda x: (h[0] * x, h.pop(0)),
        mp.zeros(3, 1),
        mp.eye(3) * 10**12,
        values,
        mp.mpf(1e-4) ** 2,
    )
    post = tp.solve(problem, times=range(9))
    assert_log_z(post, truth)
    assert_moments(post.mean, post.cov, truth.smoothed)


def test_a_quadratic_cost_is_one_more_observation():
    model = seasonal(1e6)
    problem = model.problem().replace(
        observations=replace(model, values=model.values[:-1]).problem().observations,
        terminal=lambda x: (
            ((x[..., 0] + x[..., 2] - 5.762) / 1e-3) ** 2 / 2 + math.log(2 * math.pi * 1e-6) / 2
        ),
    )
    post, truth = tp.solve(problem, times=range(6)), model.truth()
    assert_log_z(post, truth)
    assert_moments(post.mean, post.cov, truth.smoothed)


@pytest.mark.parametrize("build", [seasonal, hidden])
def test_a_quadratic_log_likelihood(build):
    model = build(1e6)

    def log_likelihood(t, x, y):
        return torch.distributions.Normal(x @ model.operator.T, model.std, False).log_prob(y)

    times, truth = range(len(model.values)), model.truth()
    seen = tp.Observations(times, model.values, log_likelihood=log_likelihood)
    model.sigma.requires_grad_()
    post = tp.solve(model.problem().replace(observations=seen), tp.Kalman(), times=times)
    assert_log_z(post, truth, 1e-4 if build is hidden else 1e-7)
    assert_moments(post.filtered.mean, post.filtered.cov, truth.filtered)
    assert_moments(post.mean, post.cov, truth.smoothed)
    if build is hidden:
        with pytest.raises(RuntimeError, match="swamp the gradient"):
            post.log_z.backward()
    else:
        slope = torch.autograd.grad(post.log_z, model.sigma)[0] @ model.sigma
        right = (model.truth(False, 1 + mp.mpf(1e-20)).log_z - truth.log_z) / 1e-20
        assert slope.item() == pytest.approx(float(right), rel=1e-6)


@pytest.mark.parametrize("build", [seasonal, sharp, hidden])
@pytest.mark.parametrize("bend", [None, 1e-3])
def test_the_device_is_followed(build, bend, monkeypatch):
    monkeypatch.setattr(torch, "Generator", pretend.Generator)
    model = build(1e6)
    with pretend.Accelerator():
        there = {name: getattr(model, name).to(pretend.DEVICE) for name in ("matrix", "operator")}
        problem = replace(model, **there).problem().to(pretend.DEVICE)
        if bend:
            problem = problem.replace(terminal=lambda x: bend * (x[..., 0] / 40).cosh())
        post = tp.solve(problem, tp.Kalman())
        seen = problem.observations
        online = tp.OnlineFilter(
            problem.replace(observations=None, terminal=None), std=model.std, operator=seen.operator
        )
        online.update(0, 1.0).update(1, 1.0)
        found = post.log_z, post.reliable, post.cov, post.filtered.cov, post.sample(2), online.cov
        assert all(result.device == pretend.DEVICE for result in found)


def test_fit_finds_the_true_maximum():
    model = seasonal(1e6, 24)
    fit = tp.fit(lambda a: replace(model, sigma=model.sigma * a).problem(), {"a": 2.0})
    low, middle, high = (
        model.truth(False, fit.params["a"].item() + h).log_z for h in (-1e-6, 0, 1e-6)
    )
    error = float((2 * middle - low - high) / 1e-12) ** -0.5
    assert abs(high - low) / 2e-6 * error < 0.01
    assert fit.stderr["a"] == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("build", MODELS)
def test_online(build, dtype):
    model = build(1e6)
    model.sigma = model.sigma.to(dtype).double()
    problem, truth = model.problem(dtype), model.truth(False)
    operator = problem.observations.operator
    online = tp.OnlineFilter(problem.replace(observations=None), std=model.std, operator=operator)
    for t, y in enumerate(model.values):
        online.update(t, y)
    error = 1e-7 if dtype == torch.float64 else 1e-4
    assert abs(online.log_z.item() - truth.log_z) < 3 * online.log_z_error.item() < error
    mean, cov = (rounded([part]) for part in truth.filtered[-1])
    assert online.mean.dtype == dtype
    torch.testing.assert_close(online.cov.flatten(), cov[0].to(dtype), rtol=1e-5, atol=1e-14)
    assert ((online.mean - mean) / online.std).abs().max() < 0.01


@pytest.mark.parametrize("overhead", [0.05, 1e9], ids=["in windows", "singly"])
def test_the_extended_filter(overhead, monkeypatch):
    monkeypatch.setattr(tp.gaussian.extended, "_OVERHEAD", overhead)
    values, bend = 1 + 0.01 * torch.arange(16.0)[:, None].double() + 1e-4 * draws(16, 1), 0.125

    def truth(bend):
        def move(x):
            moved = mp.matrix([x[0] + x[1], x[1] + bend * mp.sin(x[1]) / 8])
            return moved, mp.matrix([[1, 1], [0, 1 + bend * mp.cos(x[1]) / 8]]), noise

        def look(x):
            return mp.matrix([x[0] + x[1] + bend * x[1] ** 2]), mp.matrix(
                [[1, 1 + 2 * bend * x[1]]]
            )

        noise = mp.eye(2) * mp.mpf(1e-4) ** 2
        return textbook(move, look, mp.zeros(2, 1), mp.eye(2) * 10**12, values, noise[0, 0])

    def step(t, x):
        return torch.stack([x.sum(-1), x[..., 1] + tensor * x[..., 1].sin() / 8], -1)

    tensor, right = vector(bend)[0].requires_grad_(), truth(bend)
    errors = {"std": 1e-4, "operator": lambda t, x: x.sum(-1) + tensor * x[..., 1] ** 2}
    problem = tp.Problem.from_step(step, 1e-4, vector(0, 0), (0, 15), start_std=1e6)
    seen = tp.Observations(range(16), values, **errors)
    post = tp.solve(problem.replace(observations=seen), tp.Kalman(), times=range(16))
    assert post.log_z.item() == pytest.approx(float(right.log_z), abs=1e-6)
    assert_moments(post.filtered.mean, post.filtered.cov, right.filtered)
    assert_moments(post.mean, post.cov, right.smoothed)
    slope = (truth(bend + mp.mpf(1e-20)).log_z - right.log_z) / 1e-20
    assert torch.autograd.grad(post.log_z, tensor)[0].item() == pytest.approx(
        float(slope), rel=1e-6
    )
    online = tp.OnlineFilter(problem, tp.Kalman(), **errors)
    for t, y in enumerate(values):
        online.update(t, y)
    assert online.log_z.item() == pytest.approx(float(right.log_z), abs=1e-6)


def totalled(times, excess=0.0, share=1.0, drift=None, **errors):
    """Two parts, and a total that is `excess` too large."""
    operator = table([[1, 0], [0, 1], [share, share]])
    values = draws(len(times), 2) @ operator.T + vector(0, 0, excess)
    seen = tp.Observations(
        times, values, operator=lambda t, x: x @ operator.T, **errors or {"std": 0}
    )
    sigma = table([[1, 0], [0.3, 0.7]])
    return tp.Problem(drift, sigma, vector(0, 0), (0, 30), start_std=1.3, observations=seen)


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize("times", [[0], [0.7, 2], range(1, 31)], ids=["t0", "later", "blocks"])
@pytest.mark.parametrize(
    "drift",
    [None, lambda t, x: t.sin() - x, lambda t, x: -x.sin()],
    ids=["still", "timed", "curved"],
)
def test_redundant_exact_data_are_named(drift, times, share):
    for excess, word in ((0.0, "are redundant"), (0.01, "are inconsistent")):
        with pytest.raises(
            tp.UnsupportedProblemError, match=rf"t = {times[0]} .*\[0, 1, 2\].* {word}"
        ):
            tp.solve(totalled(times, excess, share, drift), tp.Kalman())


@pytest.mark.parametrize("times", [[0], [1]])
def test_a_total_whose_error_is_that_of_its_parts_is_redundant(times):
    mix = table([[0.3, 0], [0, 0.7], [0.3, 0.7]])
    with pytest.raises(tp.UnsupportedProblemError, match="are redundant"):
        tp.solve(totalled(times, cov=mix @ mix.T))


def test_a_total_that_is_a_coordinate_of_its_own():
    seen = tp.Observations([1], [[0.1, 0.2, 0.3]], std=0)
    sigma = table([[0.3, 0], [0, 0.7], [0.3, 0.7]])
    with pytest.raises(tp.UnsupportedProblemError, match=r"t = 1 .*\[0, 1, 2\].* redundant"):
        tp.solve(tp.Problem(None, sigma, vector(0, 0, 0), (0, 1), observations=seen))


def test_leaving_the_total_out_as_the_message_says():
    post = tp.solve(totalled([0, 1], excess=NAN))
    first, second = draws(2, 2)
    step = torch.distributions.MultivariateNormal(first, scale_tril=table([[1, 0], [0.3, 0.7]]))
    start = torch.distributions.Normal(vector(0, 0), 1.3)
    assert post.log_z == pytest.approx((start.log_prob(first).sum() + step.log_prob(second)).item())


def test_online_refuses_a_total_after_its_parts():
    problem = totalled([1])
    errors = {"std": 0.0, "operator": problem.observations.operator}
    online = tp.OnlineFilter(problem.replace(observations=None), **errors)
    online.update(1.0, [0.3, NAN, NAN]).update(1.0, [NAN, 0.4, NAN])
    together = tp.OnlineFilter(online.problem, **errors).update(1.0, [0.3, 0.4, NAN])
    torch.testing.assert_close(online.log_z, together.log_z)
    with pytest.raises(tp.UnsupportedProblemError, match="redundant"):
        online.update(1.0, [NAN, NAN, 0.7])
