"""Each kernel against exact answers: enumeration, and draws made by rejection."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from known import vector
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

import torch_pathint as tp
from torch_pathint.mcmc import HMC, Cluster, Metropolis, Multigrid, Redraw, Unigrid
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.cluster import chain_ising, lattice_ising
from torch_pathint.mcmc.kernel import State
from torch_pathint.mcmc.lattice import Lattice
from torch_pathint.model.model import Model
from torch_pathint.numerics.labelling import components

SWEEPS = 250
quick = settings(max_examples=40, deadline=None, derandomize=True)
seeds = st.integers(0, 10**6)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3)


def stream(seed=0):
    return torch.Generator().manual_seed(seed)


def normal(generator, *shape):
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def random_lattice(shape, generator, **rest):
    """A lopsided stencil and force, uneven noise and steps, and a repeated observation."""
    d = math.prod(shape)
    stencil = normal(generator, *[5 if len(shape) == 1 else 3] * len(shape)) / 2
    drift = tp.nn.LatticeDrift(lambda x: x - x**3 + 0.3 * x.cos(), stencil, shape)
    values = normal(generator, 3, d).masked_fill(normal(generator, 3, d) > 0.3, math.nan)
    seen = tp.Observations([0.17, 0.17, 0.5], values, std=1.5)
    noise, start = 1 + normal(generator, d).abs(), normal(generator, d) / 2
    return tp.Problem(drift, noise, start, (0, 0.5), start_std=0.6, observations=seen, **rest)


def flipped_energy(ising, signs):
    flat = signs.flatten()
    pairs = sum((coupling * signs * flat[partner]).sum() for coupling, partner in ising.bonds)
    return -pairs - (ising.field * signs).sum()


@quick
@given(seeds, shapes, st.booleans(), st.booleans())
def test_the_ising_energy_is_the_action(seed, shape, periodic, by_site):
    generator = stream(seed)
    rest = {} if by_site else {"potential": lambda t, x: (x - t).exp().sum(-1)}
    action = Action(Model(random_lattice(shape, generator, **rest)), 0.1, periodic and by_site)
    x = normal(generator, action.nodes, 1, math.prod(shape))
    signs = normal(generator, *(x if by_site else x[..., :1]).shape).sign()

    def energy(signs):
        ising = lattice_ising(Lattice.of(action), x) if by_site else chain_ising(action, x)
        return flipped_energy(ising, signs)

    change = action.energy(x * signs) - action.energy(x)
    assert energy(signs) - energy(signs**2) == pytest.approx(change.item(), rel=1e-10, abs=1e-9)


@quick
@given(seeds, shapes)
def test_sites_of_one_colour_share_no_residual(seed, shape):
    problem = random_lattice(shape, stream(seed))
    reads = torch.func.jacrev(lambda x: problem.drift(0, x) + 100 * x)(problem.start) != 0
    colours = Lattice.of(Action(Model(problem), 0.1)).colours
    assert sorted(torch.cat(colours).tolist()) == list(range(math.prod(shape)))
    assert all(reads[:, sites].sum(1).max() == 1 for sites in colours)


@quick
@given(seeds, st.integers(1, 300), st.floats(0, 2))
def test_components_match_scipy(seed, size, density):
    first, second = torch.randint(size, (2, int(density * size)), generator=stream(seed))
    graph = coo_matrix((torch.ones(len(first)), (first, second)), shape=(size, size))
    wanted, labels = (
        torch.tensor(connected_components(graph, False)[1]),
        components(size, first, second),
    )
    assert torch.equal(labels[:, None] == labels, wanted[:, None] == wanted)


def test_clusters_match_enumeration():
    """Sixteen spins: four slices of a ring of four, two of them measured, and a tilt."""
    dt, noise, n, values = 0.2, 1.5, 10_000, torch.full((2, 4), math.nan)
    values[0, 1], values[1, 2] = 0.8, -1.2
    problem = tp.systems.phi4(
        (4,),
        noise=noise,
        start=vector(0.3, 0, 0, 0),
        start_std=0.9,
        t_span=(0, 3 * dt),
        observations=tp.Observations([dt, 3 * dt], values, std=0.8),
        terminal=lambda x: 0.3 * x[..., 0] * x[..., 1] + 0.2 * x[..., 3],
    )
    sizes = 0.4 + torch.rand(4, 1, 4, generator=stream(), dtype=torch.float64)
    signs = torch.cartesian_prod(*[vector(-1.0, 1.0)] * 16)
    x = sizes * signs.view(-1, 4, 4).transpose(0, 1)
    force = x.roll(1, -1) + x.roll(-1, -1) - 2 * x**3
    cost = (x[1:] - x[:-1] - dt * force[:-1]).square().sum((0, -1)) / (4 * noise * dt)
    cost += (x[0] - problem.start).square().sum(-1) / (2 * 0.81) + problem.terminal(x[3])
    cost += ((x[1, :, 1] - 0.8) ** 2 + (x[3, :, 2] + 1.2) ** 2) / (2 * 0.64)

    move, state = (
        Cluster().bind(Action(Model(problem), dt), stream(), False),
        State(sizes.repeat(1, n, 1)),
    )
    for _ in range(SWEEPS):
        state = move(state, 0)
    drawn = state.x.sign().transpose(0, 1).flatten(1)
    drawn, signs = (torch.nn.functional.pad(s, (0, 1), value=1) for s in (drawn, signs))
    exact = signs.T @ (signs * (-cost).softmax(0)[:, None])
    assert ((drawn.T @ drawn / n - exact).abs() <= 4.2 * ((1 - exact**2 + 1e-9) / n).sqrt()).all()
    counts = move.report()["cluster_sizes"]
    assert counts @ torch.arange(17) == SWEEPS * 16 * n
    assert move.report()["cluster_lifetimes"].sum() == counts.sum()


def well(**rest):
    return tp.systems.double_well(**{"start": vector(-0.4), "t_span": (0, 1)} | rest)


PROBLEMS = {
    "lattice": lambda: random_lattice((2, 2), stream(3)),
    "weighted lattice": lambda: tp.systems.phi4(
        (5,),
        start=0.2 + torch.zeros(5).double(),
        t_span=(0, 0.7),
        potential=lambda t, x: 3 * (x[..., 0] * x[..., 2] - 0.3) ** 2,
        event=tp.EndIn(lambda x: x.mean(-1)),
    ),
    "state-dependent noise": lambda: well(
        diffusion=lambda t, x: (
            (1 + x.sin() / 3)[..., None] * vector(1, 0.4, 0, -0.3, 0.8, 0.5).view(2, 3)
        ),
        start=torch.distributions.MultivariateNormal(
            vector(0.2, 0), vector(2, 1, 1, 1).view(2, 2) / 9
        ),
        observations=tp.Observations([0.45], [0.5], std=0.7, operator=lambda t, x: x.prod(-1)),
        terminal=lambda x: (x[..., 0] - 1) ** 2,
    ),
    "wall": lambda: well(
        start=torch.distributions.Uniform(vector(-1.0), vector(0.5)),
        potential=lambda t, x: torch.where(x > 0.8, math.inf, 2 * (x < 0)),
    ),
    "reach": lambda: well(event=tp.Reach(lambda x: x - 0.5)),
}
KERNELS = [
    Metropolis(),
    Unigrid(),
    Multigrid(),
    Cluster(),
    Redraw(),
    *map(HMC, ("fourier", "gaussian", "diagonal", "noise")),
    HMC(steps=2, refresh=0.3),
]


@functools.cache
def exact_draws(name):
    action = Action(Model(PROBLEMS[name]()), 0.1)
    options = {"dt": 0.1, "times": action.grid.times, "scheme": "euler", "seed": 0}
    run = tp.simulate(PROBLEMS[name](), 150_000, **options)
    chances = (run.log_weights[-1] - run.log_weights[-1].max()).exp()
    return action, run.paths[:, torch.rand(len(chances), generator=stream(1)) < chances][:, :6000]


def features(action, x):
    """For each chain: values, squares, and products of neighbours in time and in space."""
    parts = x, x * x, x * x.roll(1, 0), x * x.roll(1, -1), action.residuals(x)[1] ** 2
    pooled = [part.mean((0, -1))[None] for part in parts] + [action.energy(x)[None]]
    return torch.cat([*pooled, *(part[[0, 3, -1], :, 0] for part in parts[:2])])


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@torch.no_grad()
def test_exact_draws_do_not_drift(name, kernel):
    action, x = exact_draws(name)
    move, state, tuning = kernel.bind(action, stream(), False), State(x), State(x[:, -100:])
    assert x.shape[1] > 3000
    move.fit(tuning)
    for _ in range(8):
        state = move(state, 0)
    change = features(action, state.x) - features(action, x)
    assert (change.mean(1).abs() <= 4 * change.std(1) / math.sqrt(x.shape[1])).all()
    assert (state.x - x).square().mean() > 0.02 * x.var(1).mean()
