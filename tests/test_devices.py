"""Every feature follows the device of its inputs: CUDA if there is one, and a pretend one."""

import known
import known_control
import pretend
import pytest
import torch

import torch_pathint as tp
from experiments import calibration, nile, tasks
from torch_pathint.mcmc import HMC, Cluster, Metropolis, Multigrid, Redraw, Unigrid

pytestmark = pytest.mark.filterwarnings("ignore::torch_pathint.ReliabilityWarning")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(torch, "Generator", pretend.Generator)
    with pretend.Accelerator() as mode:
        yield mode


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=cuda)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    request.getfixturevalue("accelerator")
    return pretend.DEVICE


def on(device, *results):
    return all(result.device == device for result in results)


def test_the_pretend_device_keeps_the_rules(accelerator):
    x = torch.ones(2).to(pretend.DEVICE)
    assert on(pretend.DEVICE, x.sin() + torch.tensor(1.0), x.new_zeros(1), x[torch.tensor([0])])
    assert on(torch.device("cpu"), x.cpu()) and accelerator.waits == 1
    for mistake in (
        lambda: x + torch.ones(2),
        x.numpy,
        lambda: x.normal_(generator=torch.Generator()),
    ):
        with pytest.raises(AssertionError):
            mistake()


def well(**rest):
    seen = tp.Observations([0.5, 1], [-0.8, 0.1], std=0.4)
    rest = {"start": known.vector(-1.0), "start_std": 0.3, "observations": seen} | rest
    return tp.systems.double_well(**{"t_span": (0, 1)} | rest)


def reach():
    return well(observations=None, event=tp.Reach(lambda x: x[..., 0] - 1))


def pinned():
    return well(observations=tp.Observations([0.5, 1], [-0.8, 0.1], std=0))


def long_well():
    times = torch.linspace(0.1, 1, 130, dtype=torch.float64) ** 1.5
    return well(observations=tp.Observations(50 * times, -times, std=0.3), t_span=(0, 50))


def lattice():
    seen = tp.Observations([0.3], torch.ones(1, 9), std=1.0)
    return tp.systems.phi4((3, 3), t_span=(0, 0.5), observations=seen)


SOLVES = [
    *((problem, None) for problem in (known.a, known.f, known.h, reach, pinned)),
    *((problem, tp.Particles(300)) for problem in (known.a, known.d, known.f, known.g, reach)),
    *((problem, tp.Gaussian("corrected")) for problem in (known.d, known.f)),
    (long_well, None),
    (well, tp.Gaussian(solver="shooting", starts=1)),
    *((well, m) for m in (tp.Kalman(), tp.MomentClosure(2, 0), tp.MeanField(), tp.Ensemble(9))),
]


@pytest.mark.parametrize(
    ("problem", "method"), SOLVES, ids=lambda v: getattr(v, "__name__", str(v))
)
def test_solve(problem, method, device):
    problem = problem().to(device)
    post = tp.solve(problem.replace(start=problem.start.requires_grad_()), method, tol=0.2, seed=0)
    slope = torch.autograd.grad(post.log_z, problem.start)[0]
    assert on(device, post.log_z, post.reliable, slope, post.mean, post.cov, post.sample(2))
    assert post.filtered is None or on(device, post.filtered.std)
    assert post.plot(1).axes and post.to_xarray(2).x.shape[1] == 2


def switched(k):
    def drift(t, x):
        return torch.where(t > k, 1.0, 0.0) + (t.sin() > 0.9) - (x - k).sign()

    return {"drift": drift, "event": tp.EndIn(lambda x: x[..., 0] - k)}


def regimes(k):
    return {"drift": lambda t, x: torch.where(x > k, -x, 0.5), "period": 0.5}


def counts(k):
    return {"drift": lambda t, x: torch.poisson(k + 0 * x), "period": 0.5}


@pytest.mark.parametrize("method", [None, tp.Particles(300, None)], ids=str)
@pytest.mark.parametrize("parts", [switched, regimes, counts])
def test_switches_and_draws(parts, method, device):
    k = torch.tensor(0.4, dtype=torch.float64).to(device).requires_grad_()
    problem = well(**parts(k), observations=None, terminal=lambda x: x**2).to(device)
    post = tp.solve(problem, method, times=[1], tol=0.5, seed=0, record=lambda t, x: x > k)
    slopes = torch.autograd.grad(post.log_z, k, retain_graph=True)[0], post.mean
    assert on(device, *slopes) and slopes[0].isfinite()


KERNELS = [HMC(mass) for mass in ("gaussian", "fourier", "noise", "diagonal")]
KERNELS += [Metropolis(), Cluster(), Unigrid(), Multigrid(), Redraw()]


@pytest.mark.parametrize("kernels", [None, KERNELS], ids=["default", "all"])
@pytest.mark.parametrize("problem", [well, lattice])
def test_markov_chains(problem, kernels, device, tmp_path):
    for draws in (8, 9):
        method = tp.PathMCMC(kernels, 4, draws, 4, checkpoint_dir=tmp_path)
        post = tp.solve(problem().to(device), method, dt=0.1, seed=0)
        assert on(device, post.mean, post.mean_error, post.cov, post.sample(2))


def test_estimation(device):
    def build(a):
        return well(a=a, start=known.vector(-1.0).to(device))

    fit = tp.fit(build, {"a": 1.0}, log_prior=lambda a: -(a**2))
    online = tp.OnlineFilter(fit.problem.replace(observations=None), std=1.0).update(0.2, 0.0)
    wider = tp.memory_kernel(tp.coloured_noise(fit.problem, 0.5), [-1.0], [2.0])
    found = tp.predict(fit.problem, [2.0], draws=9).observed.low, tp.residuals(fit.problem)
    assert on(device, *found, online.mean, tp.simulate(wider, 2, dt=0.5).paths)
    assert on(device, fit.sample(8, chains=2, paths=1).paths)


@pytest.mark.parametrize("loss", [None, "log_variance", "relative_entropy", "regression"])
def test_control(loss, device, tmp_path):
    task = known_control.a(control_bounds=(-5, 5), start_std=0.1).to(device)
    loss = loss or "adjoint_matching"
    for steps in (1, 2):
        policy = tp.train(task, steps=steps, dt=0.25, loss=loss, checkpoint_dir=tmp_path)
    result = tp.evaluate(task, policy, 16)
    assert on(device, result.cost, result.controls, tp.optimality_gap(task, policy, 16).gap)
    assert on(device, tp.MPPI(task, 8, 0.5, 0.1).command([1.0]))


def test_experiments_tasks(device):
    for task in (
        tasks.cart_pole(device),
        tasks.pendulum(device),
        tasks.LinearQuadratic(device).task,
    ):
        assert on(device, tp.MPPI(task, 8, 0.2, 0.1).command(task.start))
    task = tasks.slits(device)
    assert on(device, tp.CostToGo(task).control(0.5, task.start))


def test_experiments_estimation(device, tmp_path, capsys):
    assert abs(calibration.trial(3, 0.3, device)["z"]) < 4
    nile.main(["--device", str(device), "--out", str(tmp_path)])
    assert float(capsys.readouterr().out.split()[5]) == pytest.approx(1469.18, rel=0.01)


def wave(t, x):
    return t.sin() - x


def sine(task, d):
    return task.problem.replace(
        drift=lambda t, x: x.sin(), potential=None, start=task.start.repeat(d)
    )


@pytest.mark.parametrize(
    "job",
    [
        lambda task, dt: tp.simulate(task.problem, 4, dt=dt, times=[1]),
        lambda task, dt: tp.evaluate(task, lambda t, x: -x, 4, dt=dt, times=[1]),
        lambda task, dt: tp.MPPI(task, 4, 1.0, dt, compile=False).command(task.start),
        lambda task, dt: tp.solve(task.problem.replace(drift=wave), tp.Grid(36, [(-6, 8)]), dt=dt),
        lambda task, dt: tp.solve(sine(task, 1), tp.Kalman(), dt=dt),
        lambda task, dt: tp.solve(sine(task, 40), tp.Kalman(), dt=dt, scheme="euler"),
    ],
    ids=["simulate", "evaluate", "MPPI", "Grid", "extended in windows", "extended singly"],
)
def test_steps_do_not_wait_for_the_device(job, accelerator):
    task, waits = known_control.a().to(pretend.DEVICE), []
    for steps in (64, 400):
        accelerator.waits = 0
        job(task, 1 / steps)
        waits.append(accelerator.waits)
    assert waits[1] - waits[0] <= 400**0.5


@cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("n", [10**4, 2 * 10**6])
def test_annihilation_on_cuda(n, compile):
    run = tp.simulate(known.a().cuda(), n, dt=0.01, annihilate=True, seed=0, compile=compile)
    assert run.compiled == compile
    assert abs(run.log_z - known.a_log_z(1)) < 4 * run.log_z_error
