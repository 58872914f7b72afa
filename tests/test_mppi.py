import math

import gymnasium
import known_control as known
import numpy as np
import pytest
import torch
from known import vector

import torch_pathint as tp
from experiments import tasks


def commands(controller, x, envs=20, rounds=4):
    """The mean of many environments' commands after a warm start, and its standard error."""
    for _ in range(rounds):
        u = controller(0.0, x.expand(envs, -1))
    return u.mean(0), u.std(0) / math.sqrt(envs)


@pytest.mark.parametrize("horizon", [1.0, None])
def test_the_control_cost_counts_once_under_any_plan(horizon):
    task = known.a()
    controller = tp.MPPI(task, 4000, horizon, 0.05, seed=0, compile=False)
    mean, error = commands(controller, task.start)
    first_step = 3 * (math.cosh(0.95) / math.cosh(1) - 1) / 0.05  # the mean of u over it
    assert abs(mean - first_step) < 4 * error + 1e-3 < 0.02


def test_full_matrices():
    exact = known.Matrices(2)
    controller = tp.MPPI(exact.task, 8000, dt=0.05, seed=0, compile=False)
    mean, error = commands(controller, exact.task.start)
    wanted = exact.control(0.025, exact.task.start)
    assert ((mean - wanted).abs() < 4 * error + 0.03 * wanted.norm()).all()


@pytest.mark.parametrize("bounds", [None, (-1, 1), (-1, None), (None, 0)])
def test_bounds_that_do_not_bind_leave_the_control(bounds):
    task = known.scaled(control_bounds=bounds)
    controller = tp.MPPI(task, 4000, 1.0, 0.25, seed=0, compile=False)
    mean, error = commands(controller, task.start)
    assert abs(mean + 1 / 3) < 4 * error < 0.01


@pytest.mark.parametrize("bounds", [(-1, 1), (-0.2, 3)])
def test_no_cost_means_no_control(bounds):
    task = known.a(state_cost=None, control_bounds=bounds)
    mean, error = commands(tp.MPPI(task, 500, 1.0, seed=0, compile=False), task.start, 50)
    assert abs(mean) <= 4 * error < 0.01


def test_as_a_policy_it_is_near_the_optimum():
    task = tasks.slits()
    result = tp.evaluate(task, tp.MPPI(task, 256, dt=0.1, seed=0, compile=False), 200, seed=0)
    best = tp.evaluate(task, tp.CostToGo(task).control, 200, dt=0.1, seed=0)
    assert result.dt == pytest.approx(0.1) and result.cost < best.cost + 0.5


def test_the_clock_runs_and_plans_reset():
    task = known.a(state_cost=lambda t, x: (x - torch.where(t < 5, 1, -1)) ** 2, t_span=(0, 20))
    controller = tp.MPPI(task, 2000, 1.0, 0.5, seed=0, compile=False)
    signs = [controller.command(np.zeros((2, 1))).sign()[0].item() for _ in range(14)]
    assert signs[:9] == [1] * 9 and signs[10:] == [-1] * 4
    controller.reset(where=[True, False])
    assert (controller.plan[0, :, 0] != 0).tolist() == [False, True]
    controller.reset()
    assert controller.command([0.0]) > 0


def swing(state, action):
    angle, speed = state[:, :1], state[:, 1:]
    speed = (speed + (15 * angle.sin() + 3 * action) * 0.05).clamp(-8, 8)
    return torch.cat([angle + speed * 0.05, speed], 1)


def height(state, action):
    return 4 * (1 - state[:, 0].cos()) + 0.1 * state[:, 1] ** 2


def test_gymnasium_pendulum_swings_up():
    world = gymnasium.make_vec("Pendulum-v1", 4, "sync")
    controller = tp.MPPI.from_dynamics(swing, height, 4.0, 200, 35, control_bounds=(-2, 2), seed=0)
    seen, _ = world.reset(seed=0)
    for _ in range(120):
        state = np.stack([np.arctan2(seen[:, 1], seen[:, 0]), seen[:, 2]], 1)
        seen, *_ = world.step(controller.command(state).numpy())
    assert (seen[:, 0] > 0.95).all()


def test_discrete_weights_match_a_closed_form():
    cov = vector(1.0, 0.6, 0.6, 2.0).view(2, 2)
    controller = tp.MPPI.from_dynamics(
        torch.add,
        lambda x, u: tasks.squares(x) / 2,
        cov,
        2000,
        1,
        temperature=3,
        seed=0,
        compile=False,
    )
    mean, error = commands(controller, vector(1.0, -2.0))
    exact = -torch.linalg.solve(3 * cov.inverse() + torch.eye(2), vector(1.0, -2.0))
    assert ((mean - exact).abs() < 4 * error).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: tp.MPPI(tasks.cart_pole().replace(temperature=1), 64, 0.1, **options),
        lambda **options: tp.MPPI.from_dynamics(swing, height, 1.0, 64, 3, **options),
    ],
)
def test_compiled_commands_match_eager_ones(build):
    eager, compiled = (build(seed=0, compile=choice) for choice in (False, True))
    x = torch.ones(2, 4 if eager.dt < 1 else 2)
    for _ in range(2):
        torch.testing.assert_close(compiled.command(x), eager.command(x), atol=1e-4, rtol=1e-3)
    assert compiled.compiled


@pytest.mark.parametrize(
    ("controller", "x", "message"),
    [
        (
            lambda: tp.MPPI(known.a(state_cost=lambda t, x: x.sqrt())),
            [0.1],
            "`state_cost` returned",
        ),
        (lambda: tp.MPPI(known.a(drift=lambda t, x: x.log())), [0.1], "`drift` returned NaN"),
        (lambda: tp.MPPI(known.a(terminal_cost=lambda x: x.log())), [0.1], "`terminal_cost`"),
        (lambda: tp.MPPI(known.a(terminal_cost=lambda x: math.inf)), [0.1], "infinite cost"),
        (lambda: tp.MPPI(known.a()), [0.0, 1.0], "`x` has shape"),
        (lambda: tp.MPPI(known.a()), [math.nan], "`x` must be finite"),
        (lambda: tp.MPPI(known.a(), 10**12), [0.0], "the limit is"),
        (
            lambda: tp.MPPI.from_dynamics(swing, lambda x, u: u.log(), 1, 9),
            [0, 0],
            "`running_cost`",
        ),
        (lambda: tp.MPPI.from_dynamics(swing, lambda x, u: x, 1, 9), [0, 0], "must return shapes"),
    ],
)
def test_bad_input(controller, x, message):
    with pytest.raises((ValueError, tp.ExtinctionError), match=message):
        controller().command(x)


def test_one_tight_bound_leaves_the_other_control_alone():
    task = known.scaled().replace(
        terminal_cost=lambda x: tasks.squares(x) / 2,
        start=vector(1.0, 1.0),
        control_bounds=([-100, -0.01], [100, 0.01]),
    )
    mean, error = commands(tp.MPPI(task, 4000, 1.0, 0.25, seed=0, compile=False), task.start)
    assert abs(mean[0] + 1 / 3) < 4 * error[0] + 1e-3 < 0.01 and -0.01 <= mean[1] <= 0


def test_random_dynamics_follow_the_seed():
    def commands():
        step, cost = lambda x, u: x + u + torch.randn_like(x), lambda x, u: x[:, 0] ** 2
        controller = tp.MPPI.from_dynamics(step, cost, 1.0, samples=16, horizon=3, seed=0)
        return [controller.command([1.0]).item() for _ in range(3)]

    state = torch.get_rng_state()
    assert commands() == commands() and torch.equal(state, torch.get_rng_state())
