import math
import weakref

import known_control as known
import pytest
import torch
from known import vector

import torch_pathint as tp
from experiments import tasks


@pytest.mark.parametrize(
    ("task", "method", "cost", "gradient"),
    [
        (known.a(), tp.Gaussian(), 3.644064, [2.284782]),
        (tasks.LinearQuadratic().task, tp.Gaussian(), 27.26453, [1.313456] * 20),
        (tasks.LinearQuadratic().task, None, 27.26453, [1.313456] * 20),
        (known.b(), None, 4.836587, [-3.285597]),
        (known.b().replace(t_span=(0, 10), actuation=0.1**0.5), None, 11.93782, [-8.02945]),
        (known.d(), None, 1.832897, [0.007116]),
        (known.g(), None, 1.22176, [1.93023, 0.88139]),
        (known.scaled(), None, 0.4347, [2 / 3]),
        (known.scaled(), tp.Grid(), 0.4347, [2 / 3]),
    ],
)
def test_known_values_and_gradients(task, method, cost, gradient):
    x = task.start.clone().requires_grad_()
    value = tp.CostToGo(task, method)(0.0, x)
    assert value.item() == pytest.approx(cost, abs=1e-4)
    assert torch.autograd.grad(value, x)[0].tolist() == pytest.approx(gradient, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("states", [(2,), (30, 7)])
def test_matrices_match_riccati(seed, states):
    exact = known.Matrices(seed)
    x = torch.randn(*states, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    cost_to_go = tp.CostToGo(exact.task)
    torch.testing.assert_close(cost_to_go(0, x), exact.cost(x), atol=1e-4, rtol=0)
    torch.testing.assert_close(cost_to_go.control(0.4, x), exact.control(0.4, x), atol=1e-4, rtol=0)


def test_each_state_may_have_its_own_time_out_to_far_states_and_tf():
    t, x = vector(2.0, 0.0, 1.9, 1.0)[:, None], torch.linspace(-3, 3, 7, dtype=torch.float64)
    variance = 0.15**2 + 2 - t
    exact = ((x / variance).tanh() - x) / variance
    cost_to_go = tp.CostToGo(tasks.slits().double())
    cost_to_go(0.0, [0.0])
    torch.testing.assert_close(
        cost_to_go.control(t, x[:, None])[..., 0], exact, atol=1e-3, rtol=1e-3
    )


def test_state_dependent_actuation():
    task = known.a(  # sinh x is a Brownian motion
        drift=lambda t, x: -x.tanh() / (2 * x.cosh() ** 2),
        actuation=lambda t, x: 1 / x.cosh(),
        state_cost=lambda t, x: x.sinh() ** 2 / 2,
        start=vector(3.0).asinh(),
    )
    assert tp.CostToGo(task)(0, task.start) == pytest.approx(3.644064, abs=1e-4)
    assert tp.CostToGo(task).control(0, task.start) == pytest.approx(-2.284782, abs=1e-3)


@pytest.mark.parametrize("method", [None, tp.Gaussian(), tp.Particles(2000, threshold=0)], ids=str)
def test_gradients_in_parameters_match_differences(method):
    names = "rate", "weight", "actuation", "control_cost", "temperature"
    p = {name: vector(0.8)[0].requires_grad_() for name in names}
    task = tp.ControlProblem(
        lambda t, x: p["rate"] * x.sin(),
        state_cost=lambda t, x: p["weight"] * (x - 1) ** 2,
        start=vector(0.0),
        t_span=(0, 1),
        **{name: p[name] for name in names[2:]},
    )
    cost_to_go, sampled = tp.CostToGo(task, method, seed=0), isinstance(method, tp.Particles)
    for function in (cost_to_go,) if sampled else (cost_to_go, cost_to_go.control):
        found = torch.autograd.grad(function(0.3, [[0.2], [1.5]]).sum(), list(p.values()))
        for value, slope in zip(p.values(), found, strict=True):
            ends = []
            with torch.no_grad():
                for change in (1e-4, -2e-4, 1e-4):
                    value += change
                    ends.append(function(0.3, [[0.2], [1.5]]).sum())
            assert slope == pytest.approx(
                float(ends[0] - ends[1]) / 2e-4, abs=0.05 if sampled else 1e-4
            )


@pytest.mark.parametrize("method", [None, tp.Gaussian()], ids=str)
def test_held_settings_give_way_to_a_changed_model(method):
    rate = vector(1.0)
    task = known.a(state_cost=lambda t, x: rate * x**2 / 2 + 1e-9 * x.cos())
    cost_to_go = tp.CostToGo(task, method)
    for w in (1.0, 1.01, 12.0):
        rate.fill_(w * w)
        exact = math.log(math.cosh(w)) / 2 + w * math.tanh(w) / 2
        assert cost_to_go(0, [1.0]).item() == pytest.approx(exact, abs=2e-4)


def test_particles_serve_many_dimensions():
    well = known.b()
    task = well.replace(start=-torch.ones(3), state_cost=lambda t, x: well.state_cost(t, x).sum(-1))
    cost_to_go = tp.CostToGo(task, tol=0.02, seed=0)
    assert cost_to_go(0, task.start) == pytest.approx(3 * 4.836587, abs=0.06)
    with torch.inference_mode():
        control = cost_to_go.control(0, task.start)
    assert control.tolist() == pytest.approx([3.285597 * 0.5**0.5] * 3, rel=0.03)


def test_a_batch_of_tasks():
    weights = vector(1.0, 4.0)
    task = known.a(state_cost=lambda t, x: weights * x[..., 0] ** 2 / 2, start=torch.ones(2, 1))
    w = weights.sqrt().float()
    for method in (None, tp.Grid()):
        found = tp.CostToGo(task, method)(0, torch.ones(5, 1, 1))
        torch.testing.assert_close(found[3], (w.cosh().log() + w * w.tanh()) / 2, atol=1e-4, rtol=0)


def test_control_is_clamped():
    control = tp.CostToGo(known.a(control_bounds=(-1, None))).control(0, [[3.0], [-3.0]])
    assert control.flatten().tolist() == pytest.approx([-1, 2.284782])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tp.CostToGo(known.a())(1.5, [0.0]), "outside `t_span`"),
        (lambda: tp.CostToGo(known.g())(0, [0.0]), "`x` has shape"),
        (lambda: tp.CostToGo(known.a().problem), "must be a ControlProblem"),
        (lambda: tp.CostToGo(known.a(state_cost=lambda t, x: x.sqrt()))(0, [0.1]), "`state_cost`"),
        (lambda: known.a(control_cost=-1), "`control_cost` must be positive"),
        (lambda: known.a(control_cost=torch.eye(2)), "`control_cost` has shape"),
        (lambda: known.a(temperature=0), "`temperature`"),
        (lambda: known.a(actuation=torch.ones(3, 2)), "`actuation`"),
        (lambda: known.a(control_bounds=(1, -1)), "`control_bounds`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_particles_give_the_controls_gradient_without_keeping_their_steps():
    """With no drift and a terminal cost k x^2 / 2, u = -k x / (1 + k)."""
    k, saved = torch.tensor(1.0, dtype=torch.float64, requires_grad=True), []
    task = tp.ControlProblem(
        terminal_cost=lambda x: k * x**2 / 2, start=torch.zeros(1).double(), t_span=(0, 1)
    )
    cost = tp.CostToGo(task, tp.Particles(2000, None), dt=0.05, seed=0)
    x = torch.ones(200, 1, dtype=torch.float64, requires_grad=True)

    def pack(tensor):
        saved.append(weakref.ref(own := tensor.detach()))
        return own

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda v: v):
        value = cost(0.0, x)
    assert 0 < sum(kept().numel() for kept in saved if kept() is not None) < 2000
    u = cost.control(0.0, x)
    by_k, by_x = torch.autograd.grad(u.mean(), [k, x])
    assert [u.mean().item(), by_k.item(), by_x.sum().item()] == pytest.approx(
        [-0.5, -0.25, -0.5], abs=0.01
    )
    value = cost(0.0, x).sum()
    task.terminal_cost = lambda x: k * x**2
    with pytest.raises(RuntimeError, match="before you change"):
        value.backward()
