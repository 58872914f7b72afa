"""Control problems with known answers. A, B, D and G are those of `known`, stated as control."""

import math

import torch
from known import vector

import torch_pathint as tp


def a(**rest):
    return tp.ControlProblem(
        **{"state_cost": lambda t, x: x**2 / 2, "start": vector(3.0), "t_span": (0, 1)} | rest
    )


def a_control(t, x):
    return -math.tanh(1 - float(t)) * x


def b():
    return tp.ControlProblem(
        lambda t, x: x - x**3,
        math.sqrt(0.5),
        state_cost=lambda t, x: (x - 1) ** 2,
        start=vector(-1.0),
        t_span=(0, 2),
    )


def d(x0=0.1):
    return a(state_cost=None, terminal_cost=lambda x: 8 * (x * x - 1) ** 2, start=vector(x0))


def g():
    return tp.ControlProblem(
        tp.systems.pendulum().drift,
        [[0.0], [0.8]],
        state_cost=lambda t, x: x[..., 0] ** 2 + 0.1 * x[..., 1] ** 2,
        start=vector(1.0, 0.0),
        t_span=(0, 2),
    )


def scaled(**rest):
    """R = 2 and lambda = 1/2: J = 0.434700 and u = -1/3."""
    options = {"control_cost": 2.0, "temperature": 0.5, "start": vector(1.0)} | rest
    return a(state_cost=None, terminal_cost=lambda x: x**2 / 2, **options)


def geometric():
    """dx = x (u dt + dW) with the cost (log x)^2 / 2. It is linear in log x, with drift -1/2."""
    task = a(state_cost=None, terminal_cost=lambda x: x.log() ** 2 / 2, actuation=lambda t, x: x)
    return task.replace(start=vector(math.e), bounds=(1e-6, None))


def geometric_control(t, x):
    return -(x.log() - (1 - t) / 2) / (2 - t)


GEOMETRIC_COST = 1 / 16 + math.log(2) / 2


class Matrices:
    """dx = (A x + B u) dt + noise with a full R, solved by Riccati's equation in small steps."""

    def __init__(self, seed, d=3, m=2):
        generator = torch.Generator().manual_seed(seed)
        drift, gain, mixing = (
            torch.randn(shape, generator=generator, dtype=torch.float64) / 2
            for shape in ((d, d), (d, m), (m, m))
        )
        weight = mixing @ mixing.T + torch.eye(m) / 2
        self.task = tp.ControlProblem(
            lambda t, x: x @ drift.T,
            gain,
            state_cost=lambda t, x: (x * x).sum(-1),
            control_cost=weight,
            temperature=0.7,
            start=torch.ones(d, dtype=torch.float64),
            t_span=(0, 1),
        )
        self.feedback = torch.linalg.solve(weight, gain.T)

        def rates(s):
            shaped = s @ gain @ self.feedback
            return 2 * torch.eye(d) + drift.T @ s + s @ drift - shaped @ s, 0.35 * shaped.trace()

        self.hessians, self.constant = [0 * drift], 0
        for _ in range(1000):
            slope, noise = rates(self.hessians[0] + rates(self.hessians[0])[0] / 2000)
            self.hessians.insert(0, self.hessians[0] + slope / 1000)
            self.constant += noise / 1000

    def cost(self, x):
        return (x @ self.hessians[0] * x).sum(-1) / 2 + self.constant

    def control(self, t, x):
        return -x @ (self.feedback @ self.hessians[round(1000 * float(t))]).T
