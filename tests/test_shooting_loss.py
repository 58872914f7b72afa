import math

import known
import pytest
import torch
from known import vector

import torch_pathint as tp


def test_closed_form_for_a_batch_of_momenta():
    p0 = vector(-1.0, 0.0, 2.0)
    exact = (3 * math.sinh(1) + p0 * math.cosh(1)) ** 2
    torch.testing.assert_close(tp.shooting_loss(known.a(), p0[:, None]), exact)


def test_training_on_the_loss_finds_the_mode():
    p0 = vector(0.0).requires_grad_()
    optimiser = torch.optim.LBFGS([p0], line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = tp.shooting_loss(known.a(), p0)
        loss.backward()
        return loss

    optimiser.step(closure)
    assert p0.item() == pytest.approx(-3 * math.tanh(1), abs=1e-6)


@pytest.mark.parametrize("problem", [known.f, known.d, lambda: known.g().replace(start_std=0.3)])
def test_vanishes_on_the_mode(problem):
    p0 = tp.solve(problem(), tp.Gaussian(), tol=1e-8).mode.p[0]
    assert tp.shooting_loss(problem(), p0) < 1e-8
    assert tp.shooting_loss(problem(), p0 + 0.01) > 1e-5


def test_restarts_carry_a_long_horizon():
    problem = known.b(0.1, 10)
    with pytest.raises(tp.ConvergenceError, match="restarts"):
        tp.shooting_loss(problem, vector(20.0))
    times = torch.arange(10.0)
    mode = tp.solve(problem, tp.Gaussian(), times=times, tol=1e-6).mode
    assert tp.shooting_loss(problem, mode.p[0], (times[1:], mode.x[1:], mode.p[1:])) < 1e-8
    assert tp.shooting_loss(problem, mode.p[0], (times[1:], mode.x[1:] + 0.01, mode.p[1:])) > 1e-4


def test_gradient_counts_a_tensor_and_its_descendant_once():
    def loss(theta, p0):
        rate = theta.exp()
        problem = known.b(tf=0.3).replace(
            drift=lambda t, x: theta * x - rate * x**3, diffusion=rate
        )
        return tp.shooting_loss(problem, p0)

    inputs = vector(0.2).requires_grad_(), vector(0.5).requires_grad_()
    assert torch.autograd.gradcheck(loss, inputs, eps=1e-4, atol=1e-5, check_undefined_grad=False)


def test_second_derivatives_are_refused():
    p0 = vector(0.0).requires_grad_()
    with pytest.raises(RuntimeError, match="Second derivatives"):
        torch.autograd.grad(tp.shooting_loss(known.a(), p0), p0, create_graph=True)
