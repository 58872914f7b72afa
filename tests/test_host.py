"""The library under a host program's settings, which it must neither suffer from nor change."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import distributions, nn

import torch_pathint as tp
from torch_pathint.model.start import Start
from torch_pathint.numerics import compilation, processes, recomputation
from torch_pathint.reporting import checkpoints


def number(*values):
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def problem(power=3, **rest):
    rate, seen = number(1.0), tp.Observations([0.5, 1.0], number(0.3, 0.1), std=0.5)
    rest = {"start": number(0.2), "observations": seen} | rest
    return tp.Problem(lambda t, x: -rate * x**power, 1.0, t_span=(0, 1), **rest)


def task():
    return tp.ControlProblem(
        drift=lambda t, x: -x,
        actuation=1.0,
        start=number(1.0),
        t_span=(0, 1),
        terminal_cost=lambda x: (x * x).sum(-1),
    )


def solved(method, power=3):
    post = tp.solve(problem(power), method, dt=0.25, seed=0)
    return torch.cat([post.mean, post.std, post.sample(1, 0)[:, 0]])


def fitted():
    return tp.fit(lambda a: problem(1, start=a), {"a": number(0.0)}, dt=0.5).interval()["a"][0]


JOBS = {
    "simulate": lambda: tp.simulate(problem(), 4, dt=0.25, seed=0).paths,
    "predict": lambda: tp.predict(problem(1), [2.0], draws=9, seed=0).observed.low,
    "residuals": lambda: tp.residuals(problem(1)),
    "velocity": lambda: tp.velocity(problem(), 0.0, number(0.1), tol=0.1),
    "Kalman": lambda: solved(tp.Kalman(), 1),
    "Gaussian": lambda: solved(tp.Gaussian()),
    "Particles": lambda: solved(tp.Particles(200)),
    "fit": fitted,
    "online": lambda: tp.OnlineFilter(problem(1, observations=None), std=1).update(1, 0.3).mean,
    "evaluate": lambda: tp.evaluate(task(), lambda t, x: -x, 8, dt=0.25, seed=0).cost,
    "CostToGo": lambda: tp.CostToGo(task()).control(0.0, number(1.0)),
    "MPPI": lambda: tp.MPPI(task(), 8, dt=0.25, seed=0).command(number(1.0)),
    "train": lambda: tp.train(task(), steps=1, dt=0.5, seed=0)(number(0.0)[0], number(1.0)),
}


@functools.cache
def plainly(job):
    return JOBS[job]()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_hosts_modes_change_no_answer(job, setting):
    expected = plainly(job)
    with setting():
        found = JOBS[job]()
    assert torch.allclose(found, expected)


def test_the_users_functions_keep_the_default_device():
    places = set()

    def drift(t, x):
        places.add(torch.ones(1).device.type)
        return -x

    with torch.device("meta"):
        tp.simulate(problem().replace(drift=drift), 2, dt=0.5)
    assert places == {"meta"}


def test_a_problem_made_in_inference_mode_has_gradients_later():
    with torch.inference_mode():
        seen = tp.Observations([1.0], [1.0], std=1.0)
        made = tp.Problem(None, 1.0, np.zeros(1), (0, 1), observations=seen, bounds=(-50, 50))
    for method in (tp.Gaussian(), tp.Grid(), tp.Particles(2000)):
        push = number(0.0).requires_grad_()
        pushed = made.replace(drift=lambda t, x, push=push: push.expand_as(x))
        log_z = tp.solve(pushed, method, dt=0.5, seed=0).log_z
        assert torch.autograd.grad(log_z, push)[0].item() == pytest.approx(0.5, abs=0.05)


class Triangle(distributions.Distribution):
    """The density 2 x on (0, 1), with no `expand` and no stated support."""

    def __init__(self):
        self.top = number(1.0)
        super().__init__(self.top.shape, validate_args=False)

    def sample(self, shape=()):
        return torch.rand(*shape, 1, dtype=self.top.dtype).sqrt()

    def log_prob(self, x):
        return torch.where(x < self.top, (2 * x).log(), -torch.inf)


def shifted():
    unit = distributions.Uniform(number(0.0), number(1.0))
    return distributions.TransformedDistribution(unit, distributions.AffineTransform(2.0, 1.0))


@pytest.mark.parametrize(("law", "mean"), [(shifted, 2.5), (Triangle, 2 / 3)])
def test_any_law_is_a_start(law, mean):
    free = tp.Problem(None, 0.1, law(), (0, 1))
    for method in (tp.Grid(), tp.Particles(2000)):
        post = tp.solve(free, method, times=[1], dt=0.5, tol=0.02, seed=0)
        assert post.mean.item() == pytest.approx(mean, abs=0.03)
    assert Start(free.start, None).log_density(number(-1.0, 5.0)[:, None]).isneginf().all()
    assert tp.simulate(free.float(), 2, dt=1).paths.dtype == torch.float32


def test_a_moved_law_leaves_the_original_and_follows_its_parameter():
    law = distributions.Normal(nn.Parameter(torch.zeros(1)), torch.ones(1))
    moved = tp.Problem(None, 1.0, law, (0, 1)).double()
    law.loc.data.add_(3)
    mean = tp.solve(moved, times=[1]).mean
    assert (
        mean.item() == pytest.approx(3) and mean.dtype == moved.start.scale.dtype == torch.float64
    )
    assert law.scale.dtype == torch.float32


def test_a_checkpoint_holds_numpy_state(tmp_path):
    state = {np.str_("rate"): np.float64(2), "mean": np.arange(3.0), "names": np.array(["a"])}
    allowed = set(torch.serialization.get_safe_globals())
    checkpoints.write(path := tmp_path / "checkpoint.pt", "fit", state)
    found = checkpoints.read(path, "fit")
    assert all(np.array_equal(found[name], value) for name, value in state.items())
    assert set(torch.serialization.get_safe_globals()) == allowed

    with pytest.raises(tp.CheckpointError, match="was not written"):
        checkpoints.write(path, "fit", {"state": np.random.default_rng()})
    assert checkpoints.read(path, "fit")["rate"] == 2


def test_a_checkpoint_of_the_first_format_opens(tmp_path):
    torch.save({"format": 1, "kind": "fit", "x": torch.ones(1)}, path := tmp_path / "old.pt")
    assert checkpoints.read(path, "fit")["x"] == 1


def test_a_retained_gradient_is_counted_once():
    leaf = number(1.0).requires_grad_()
    rate = 2 * leaf
    rate.retain_grad()
    x = number(3.0)
    for _ in range(2):
        (x,) = recomputation.recomputed(lambda x: (rate * x,), recomputation.LONG, [rate])(x)
    x.backward()
    assert (rate.grad.item(), leaf.grad.item()) == (12, 24)


@pytest.fixture
def backend(monkeypatch):
    """Puts a function of the test's in place of the compiler's backend."""
    compile = torch.compile
    monkeypatch.setattr(compilation, "_no_compiler", set())
    for cached in ("_compiled", "_can_compile"):
        fresh = functools.cache(getattr(compilation, cached).__wrapped__)
        monkeypatch.setattr(compilation, cached, fresh)

    def use(backend):
        def replaced(function, options=None, **rest):
            return compile(function, backend=backend, **rest)

        monkeypatch.setattr(torch, "compile", replaced)

    return use


def test_compiling_leaves_the_hosts_settings(backend, monkeypatch):
    backend("eager")
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)
    torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()
    kernel = compilation.Kernel(lambda x: distributions.Normal(x, x).log_prob(x), True)
    with torch._dynamo.config.patch(recompile_limit=5):
        kernel(torch.ones(2))
        assert kernel.compiled and torch._dynamo.config.recompile_limit == 5
    with pytest.raises(ValueError, match="scale"):
        distributions.Normal(0.0, -1.0)
    torch.compile(lambda x: distributions.Normal(x, x).log_prob(x), fullgraph=True)(torch.ones(2))


def test_a_missing_compiler_is_looked_for_once(backend):
    attempts = []

    def missing(graph, inputs):
        attempts.append(graph)
        raise FileNotFoundError("no C++ compiler")

    backend(missing)
    assert compilation.Kernel(lambda x: 2 * x, True)(number(1.0)) == 2
    first = len(attempts)
    controller = tp.MPPI(task(), 8, dt=0.5, seed=0, compile=True)
    for _ in range(2):
        controller.command(number(1.0))
        controller.reset()
    assert not tp.simulate(problem(), 4, dt=0.5, compile=True).compiled
    assert len(attempts) == first > 0


def test_a_group_that_is_only_for_gpus_carries_no_cpu_tensor(monkeypatch):
    groups = []

    def collective(*args, group=None):
        groups.append(args[2] if len(args) > 2 else group)

    with contextlib.ExitStack() as stack:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
        for name in ("all_reduce", "all_gather", "all_gather_object"):
            monkeypatch.setattr(dist, name, collective)
        pair = processes.Processes(0, 2)
        pair.from_first(lambda: 1)
        pair.stack(number(1.0))
        pair.average([number(1.0)])
        assert len(groups) == 4 and len(set(groups)) == 1
        assert groups[0] not in (None, dist.group.WORLD) and dist.get_backend(groups[0]) == "gloo"
