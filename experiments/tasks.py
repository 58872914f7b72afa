"""Control problems that the experiments, the benchmarks and the tests share."""

import math

import torch

import torch_pathint as tp


def squares(x):
    return (x * x).sum(-1)


class LinearQuadratic:
    """Twenty unstable coordinates with quadratic costs. Riccati's equation has a closed form."""

    optimum = 27.26453

    def __init__(self, device="cpu"):
        self.task = tp.ControlProblem(
            lambda t, x: x,
            state_cost=lambda t, x: squares(x),
            terminal_cost=lambda x: squares(x) / 2,
            start=torch.full((20,), 0.5, device=device),
            t_span=(0, 1),
        )

    def exact(self, t, x):
        return -(1 + math.sqrt(3) * math.tanh(math.sqrt(3) * (1 - float(t)))) * x


class Wells:
    """Ten double wells, with 1,024 minima, after Domingo-Enrich et al. With a seed, rotated."""

    optimum = 2.08743

    def __init__(self, device="cpu", seed=None):
        depth = torch.tensor([5.0] * 3 + [1.0] * 7, device=device)
        weight = torch.tensor([3.0] * 3 + [1.0] * 7, device=device)
        self.rotation = None
        if seed is not None:
            matrix = torch.randn(10, 10, generator=torch.Generator().manual_seed(seed))
            self.rotation = torch.linalg.qr(matrix).Q.to(device)

        def drift(z):
            return 4 * depth * z * (1 - z * z)

        def terminal(z):
            return weight * (z * z - 1) ** 2

        self.task = tp.ControlProblem(
            lambda t, x: self.outward(drift(self.inward(x))),
            terminal_cost=lambda x: terminal(self.inward(x)).sum(-1),
            start=0 * depth,
            t_span=(0, 1),
        )
        factors = tp.Problem(
            lambda t, z: drift(z[..., 0])[..., None],
            1.0,
            0 * depth[:, None].double(),
            (0, 1),
            terminal=lambda z: terminal(z[..., 0]),
        )
        grid, times = tp.Grid(400, [(-2.3, 2.3)]), torch.linspace(0, 1, 1001, dtype=torch.float64)
        field = tp.solve(factors, grid, times=times).field
        self.slopes = torch.gradient(field.log_z, spacing=field.axes, dim=-1)[0].float()

    def inward(self, x):
        """The coordinates in which the problem separates."""
        return x if self.rotation is None else x @ self.rotation

    def outward(self, z):
        return z if self.rotation is None else z @ self.rotation.T

    def exact(self, t, x):
        place = ((self.inward(x) + 2.3) * (399 / 4.6)).clamp(0, 398)
        row, wells = self.slopes[round(1000 * float(t))], torch.arange(10, device=x.device)
        return self.outward(row[wells, place.long()].lerp(row[wells, place.long() + 1], place % 1))


def control_error(known, n=1000):
    """A function that gives a policy's squared error over the exact control's, on optimal paths."""
    times = (torch.arange(100, dtype=torch.float64) + 0.5) / 100
    best = tp.evaluate(known.task, known.exact, n, dt=0.001, times=times, seed=12345)

    @torch.no_grad()
    def error(policy):
        found = torch.stack(list(map(policy, times.to(best.paths.device), best.paths)))
        return float((found - best.controls).square().sum() / best.controls.square().sum())

    return error


def pendulum(device="cpu"):
    """Gymnasium's pendulum, whose torque is too weak to lift it at once. The angle 0 is upright."""

    def drift(t, x):
        angle, speed = x.unbind(-1)
        return torch.stack([speed, 15 * angle.sin()], -1)

    return tp.ControlProblem(
        drift,
        [[0.0], [3.0]],
        state_cost=lambda t, x: 4 * (1 - x[..., 0].cos()) + 0.1 * x[..., 1] ** 2,
        control_cost=0.2,
        temperature=0.02,
        control_bounds=(-2, 2),
        start=torch.tensor([math.pi, 0.0], device=device),
        start_std=0.3,
        t_span=(0, 5),
    )


def cart_pole(device="cpu"):
    """A pole of 0.1 kg and 0.5 m on a cart of 1 kg: position, angle from upright, their rates."""

    def actuation(t, x):
        sin, cos = x[..., 1].sin(), x[..., 1].cos()
        push = 1 / (1 + 0.1 * sin**2)
        return torch.stack([0 * push, 0 * push, push, -2 * cos * push], -1)[..., None]

    def drift(t, x):
        _, angle, speed, spin = x.unbind(-1)
        sin, cos = angle.sin(), angle.cos()
        force = 0.1 * sin * (0.5 * spin**2 - 9.81 * cos)
        falling = torch.stack([speed, spin, 0 * sin, 2 * 9.81 * sin], -1)
        return falling + actuation(t, x)[..., 0] * force[..., None]

    def cost(x):
        position, angle, speed, spin = x.unbind(-1)
        return 10 * (1 - angle.cos()) + position**2 + 0.1 * speed**2 + 0.1 * spin**2

    return tp.ControlProblem(
        drift,
        actuation,
        state_cost=lambda t, x: cost(x),
        terminal_cost=cost,
        control_cost=0.1,
        temperature=0.02,
        control_bounds=(-15, 15),
        start=torch.tensor([0, math.pi, 0, 0], device=device),
        start_std=0.1,
        t_span=(0, 3),
    )


def slits(device="cpu", width=0.15):
    """Kappen's delayed choice: pass through one of two narrow slits, at -1 and 1, at t = 2."""

    def miss(x):
        return -(-(torch.stack([x - 1, x + 1]) ** 2) / (2 * width**2)).logsumexp(0)

    return tp.ControlProblem(terminal_cost=miss, start=torch.zeros(1, device=device), t_span=(0, 2))
