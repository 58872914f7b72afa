import math

import known_control as known
import pytest
import torch
from known import vector

import torch_pathint as tp

MATRICES = known.Matrices(0)


def idle(t, x):
    return 0


@pytest.mark.parametrize(
    ("task", "policy", "cost"),
    [
        (known.a(), known.a_control, 3.644064),
        (known.a(), idle, 4.75),
        (known.a(start_std=2.0), known.a_control, 3.644064 + 2 * math.tanh(1)),
        (known.a(control_bounds=(-1, 1)), lambda t, x: -5, 19 / 6 + 0.75),
        (known.scaled(), lambda t, x: -x / (3 - t), 0.4347),
        (known.geometric(), known.geometric_control, known.GEOMETRIC_COST),
        (MATRICES.task, MATRICES.control, MATRICES.cost(MATRICES.task.start)),
        (known.b(), tp.CostToGo(known.b()).control, 4.836587),
    ],
)
def test_cost_is_that_of_continuous_time(task, policy, cost):
    result = tp.evaluate(task, policy, 40_000, seed=0)
    assert abs(result.cost - cost) < 4 * result.cost_error < 0.03 * cost


def test_a_given_step_holds_the_control():
    result = tp.evaluate(known.scaled(), lambda t, x: -x / 3, 100_000, dt=1.0, seed=0)
    assert abs(result.cost - (1 / 9 + (4 / 9 + 1 / 4) / 2)) < 4 * result.cost_error


@pytest.mark.parametrize("options", [{}, {"dt": 0.3}, {"times": [1.0, 0.25]}])
def test_controls_belong_to_the_paths(options):
    task = known.d().replace(control_bounds=(-0.5, None), start=torch.zeros(3, 1))
    result = tp.evaluate(task, lambda t, x: t - x, 50, seed=0, **options)
    assert result.cost.shape == (3,) and result.paths.shape == (len(result.times), 50, 3, 1)
    wanted = (result.times.view(-1, 1, 1, 1).float() - result.paths).clamp(min=-0.5)
    torch.testing.assert_close(result.controls, wanted)


@pytest.mark.parametrize("n", [20, 60_000])
def test_gradients_match_differences(n):
    def cost(gain, rate, actuation, start):
        task = known.a(drift=lambda t, x: rate * x.sin(), actuation=actuation, start=start[None])
        return tp.evaluate(task, lambda t, x: -gain * x, n, dt=0.1, seed=0).cost

    assert torch.autograd.gradcheck(cost, [vector(0.7)[0].requires_grad_() for _ in range(4)])


def test_gradient_through_a_jump():
    push = vector(0.3).requires_grad_()
    task = known.a(state_cost=None, terminal_cost=lambda x: (x < 0).double(), start=vector(0.0))
    tp.evaluate(task, lambda t, x: push, 100_000, dt=0.25, seed=0).cost.backward()
    assert push.grad == pytest.approx(0.3 - math.exp(-0.045) / math.sqrt(2 * math.pi), abs=0.005)
    cost = tp.evaluate(task.replace(start=push), idle, 100_000, dt=0.25, seed=0).cost
    assert torch.autograd.grad(cost, push)[0] == pytest.approx(push.grad.item() - 0.3, abs=0.01)


@pytest.mark.parametrize("start_std", [None, 1.0])
def test_gap_is_the_excess_cost(start_std):
    task = known.scaled(start_std=start_std)
    squared = 1 + (start_std or 0) ** 2
    excess = (squared + 0.25) / 2 - (0.4347 + (squared - 1) / 3)
    found = tp.optimality_gap(task.replace(), idle, 40_000, seed=0)
    assert abs(found.gap - excess) < 4 * found.error + 0.05 * excess * (start_std or 0)
    best = tp.optimality_gap(task, lambda t, x: -x / (3 - t), seed=0)
    assert best.gap < 1e-3 and best.ess > 0.99 > found.ess


@pytest.mark.parametrize("policy", [known.a_control, lambda t, x: x.sin() - 2])
def test_any_policy_guides_particles_to_the_same_cost(policy):
    task = known.a()
    post = tp.solve(task.problem, tp.Particles(20_000, task.guide(policy)), dt=0.01, seed=0)
    assert abs(post.log_z + 3.644064) < 4 * post.log_z_error + 1e-4


def test_the_optimal_guide_has_almost_no_variance_in_any_units():
    task, options = MATRICES.task, {"dt": 0.01, "seed": 0}
    guides = task.guide(MATRICES.control), None
    guided, plain = (tp.solve(task.problem, tp.Particles(4000, g), **options) for g in guides)
    assert guided.log_z_error < plain.log_z_error / 10


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda t, x: x[..., 0], "`policy` returned shape"),
        (lambda t, x: (x - 2.9).sqrt(), "`policy` returned NaN at t ="),
        ("left", "`policy` must be a function"),
    ],
)
def test_bad_policy(policy, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tp.evaluate(known.a(), policy, 100, seed=0)


def test_a_wall_that_paths_hit_costs_infinity():
    task = known.a(terminal_cost=lambda x: torch.where(x < 3, math.inf, 0))
    assert tp.evaluate(task, idle, 100, seed=0).cost == math.inf


def test_steps_land_on_a_policys_own_switches():
    pulse = tp.Signal([0, 0.3, 0.31], [0.0, -100.0, 0.0])
    with torch.inference_mode():
        result = tp.evaluate(known.scaled(), lambda t, x: pulse(t) + 0 * x, seed=0)
    assert abs(result.cost - 100.125) < 4 * result.cost_error


def test_gradient_of_a_policy_that_jumps():
    def cost(push):
        return tp.evaluate(
            known.scaled(), lambda t, x: -push * x.sign(), 10**5, dt=0.1, seed=0
        ).cost

    push = vector(1.5).requires_grad_()
    difference = (cost(vector(1.55)) - cost(vector(1.45))) / 0.1
    assert torch.autograd.grad(cost(push), push)[0] == pytest.approx(float(difference), abs=0.01)


def test_compiled_evaluation_and_its_gradient():
    """Under u = -a x, with a terminal cost x^2 / 2, the second moment gives the cost exactly."""
    a = torch.tensor(0.7, requires_grad=True)
    task = tp.ControlProblem(terminal_cost=lambda x: x**2 / 2, start=[1.0], t_span=(0, 1))
    moment, exact = 1, 0
    for _ in range(18):
        moment, exact = (1 - a / 18) ** 2 * moment + 1 / 18, exact + a**2 * moment / 36
    exact, traced = exact + moment / 2, []

    def policy(t, x):
        traced.append(torch.compiler.is_compiling())
        return -a * x

    found = tp.evaluate(task, policy, 50_000, dt=1 / 18, times=[0.5], seed=0, compile=True)
    assert sum(traced) == 18
    assert abs(found.cost - exact) < 4 * found.cost_error
    assert torch.allclose(found.controls, -a * found.paths)
    slopes = [torch.autograd.grad(cost, a)[0].item() for cost in (found.cost, exact)]
    assert slopes[0] == pytest.approx(slopes[1], abs=0.01)


def test_a_policy_is_reset_first_and_its_randomness_follows_the_seed():
    class Jittery:
        def reset(self):
            self.u = 0

        def __call__(self, t, x):
            self.u = self.u + torch.randn(())
            return self.u - x

    task = tp.ControlProblem(start=[1.0], t_span=(0, 1))
    first, again, other = (tp.evaluate(task, Jittery(), 9, dt=0.1, seed=k).cost for k in (0, 0, 1))
    assert first == again != other
