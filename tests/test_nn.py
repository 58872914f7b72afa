import known
import pytest
import torch
from known import vector

import torch_pathint as tp


def test_three_ways_to_write_the_double_well():
    drifts = (
        tp.nn.PolynomialDrift([0, 1, 0, -1]),
        tp.nn.GradientFlow(lambda t, x: ((x**2 - 1) ** 2).sum(-1) / 4),
        tp.nn.LatticeDrift(lambda x: -(x**3), [1.0], (1,)),
    )
    for drift in drifts:
        problem = known.b().replace(drift=drift, potential=tp.nn.QuadraticPotential(2.0, 1.0))
        assert tp.solve(problem, tp.Gaussian()).log_z.item() == pytest.approx(-5.151957, abs=1e-5)


def test_lattice_drift_reads_the_stencil_as_written():
    x = torch.arange(12.0).view(3, 4)
    drift = tp.nn.LatticeDrift(torch.zeros_like, [[0, 0, 2.0]], (3, 4))
    assert torch.equal(drift(0, x.flatten()).view(3, 4), 2 * x[:, [1, 2, 3, 0]])


def test_phi4_is_the_gradient_flow_of_its_energy():
    def energy(t, x):
        phi = x.unflatten(-1, (3, 4))
        bonds = (phi - phi.roll(1, -1)) ** 2 + (phi - phi.roll(1, -2)) ** 2
        return (0.7 * bonds / 2 - phi**2 + phi**4 / 2).sum((-2, -1))

    x = torch.randn(5, 12, generator=torch.Generator().manual_seed(0))
    drift = tp.systems.phi4((3, 4), coupling=0.7).drift
    torch.testing.assert_close(drift(0, x), tp.nn.GradientFlow(energy)(0, x))


def test_lorenz_systems():
    assert tp.systems.lorenz63().drift(0, vector(1, 2, 3)).tolist() == [10, 23, -6]
    assert tp.systems.lorenz96(5).drift(0, vector(1, 2, 3, 4, 5)).tolist() == [-3, 4, 11, 13, -5]


def test_networks_see_time_at_a_large_offset():
    def network(t0):
        torch.manual_seed(0)
        return tp.nn.MLPDrift(2, t_span=(t0, t0 + 1))

    x, t = torch.ones(2), torch.tensor(0.1, dtype=torch.float64)
    torch.testing.assert_close(network(2_450_000)(2_450_000 + t, x), network(0)(t, x))
    assert not torch.allclose(network(0)(t, x), network(0)(2 * t, x))


def test_networks_train_through_two_methods_alike():
    torch.manual_seed(0)
    problem = tp.Problem(
        tp.nn.MLPDrift(2, [8], t_span=(0, 1)),
        0.05,
        torch.ones(2),
        (0, 1),
        potential=tp.nn.MLPPotential(2, [8]),
        terminal=tp.nn.QuadraticPotential(),
    )

    def gradient(method):
        log_z = tp.solve(problem, method, dt=0.05, seed=0).log_z
        return torch.cat([g.flatten() for g in torch.autograd.grad(log_z, problem.parameters())])

    torch.testing.assert_close(
        gradient(tp.Gaussian()), gradient(tp.Particles(4000)), atol=0.01, rtol=0
    )


def test_a_policy_takes_a_time_for_each_state():
    torch.manual_seed(0)
    policy, t, x = tp.nn.NeuralPolicy(3, 2, (5, 6)), 5 + torch.rand(12), torch.randn(12, 3)
    assert not policy(5.5, x).any()
    for weight in policy.parameters():
        weight.data.normal_(std=0.3)
    torch.testing.assert_close(policy(t, x), torch.stack(list(map(policy, t, x))))
