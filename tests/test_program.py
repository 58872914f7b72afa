"""What a recorded graph claims of a function, held against brute force."""

import math
import random

import numpy as np
import pytest
import torch
from known import vector
from torch.nn import functional

import torch_pathint as tp
from torch_pathint.model.model import Model
from torch_pathint.program.operations import Kind
from torch_pathint.program.recording import record

F64 = torch.float64


def term(function, d=2):
    model = Model(tp.Problem(None, 1.0, torch.ones(d, dtype=F64), (0, 1)))
    return model.term("it", function, [(), (d,)])


def in_place(t, x):
    out = torch.zeros_like(x)
    out[..., 0] = x[..., 1] * x[..., 0]
    return out


INF = math.inf


@pytest.mark.parametrize(
    ("function", "degree", "jumps", "timed"),
    [
        (lambda t, x: torch.ones_like(x) / 2, 0, False, False),
        (
            lambda t, x: functional.linear(x, torch.eye(2).to(x)).roll(1, -1) * t.sin(),
            1,
            False,
            True,
        ),
        (lambda t, x: torch.einsum("...i,...i", x, x) / 3, 2, False, False),
        (lambda t, x: torch.distributions.Normal(x, 2.0).log_prob(torch.ones(2)), 2, False, False),
        (in_place, 2, False, False),
        (lambda t, x: x.clamp(max=1e9), INF, False, False),
        (lambda t, x: 1 / x, INF, False, False),
        (lambda t, x: x / (1 + x * x).sqrt(), INF, False, False),
        (lambda t, x: (1 / x).tanh(), INF, True, False),
        (lambda t, x: torch.from_numpy(x.numpy() ** 3), INF, True, False),
        (lambda t, x: x.new_tensor(x.tolist()), INF, True, False),
        (lambda t, x: x * (x < 1e9), INF, True, False),
        (lambda t, x: x.floor(), INF, True, False),
        (lambda t, x: torch.special.airy_ai(x), INF, True, False),
        (lambda t, x: x * math.exp(t), 1, False, True),
        (lambda t, x: x * t.numpy().item(), 1, False, True),
        (lambda t, x: x**3 if 0.3 < t < 0.3001 else x, INF, False, True),
        (lambda t, x: x**3 if 0.3 < float(t) < 0.3001 else x, INF, False, True),
    ],
)
def test_traits(function, degree, jumps, timed):
    traits = term(function).traits
    assert (traits.degree, traits.jumps, traits.timed) == (degree, jumps, timed)


def test_a_jump_is_told_from_a_seam():
    assert not term(lambda t, x: torch.where(x.abs() < 1, x * x / 2, x.abs() - 0.5)).rough
    assert not term(lambda t, x: ((x + math.pi) % (2 * math.pi) - math.pi) ** 2).rough
    assert term(lambda t, x: 1.0 * ((x - 4).norm(dim=-1) < 0.05), d=5).rough
    assert term(lambda t, x: x + 1e-6 * (x > 500)).rough


def test_the_key_leaves_out_the_numbers():
    def program(a):
        return record(
            lambda t, x: (a * x).sin() + torch.tensor(a), vector(0)[0], torch.ones(2, 3, 1)
        )

    assert program(2.0).key == program(3.0).key
    assert program(2.0).same(program(2.0)) and not program(2.0).same(program(3.0))


def test_a_compiled_drift_stays_compiled():
    graphs = []
    drift = torch.compile(lambda t, x: x - x**3, backend=lambda graph, _: graphs.append(1) or graph)
    tp.simulate(tp.Problem(drift, 1.0, [0.0], (0, 1)), 4, dt=0.5)
    before = len(graphs)
    drift(torch.zeros(()), torch.ones(7, dtype=F64))
    assert 0 < before < len(graphs)


def largest_jump(function, low, high, points=2001):
    """The change that is left when each interval is bisected down to rounding; and where."""
    line = torch.linspace(low, high, points, dtype=F64)
    a, b = line[:-1], line[1:]
    for _ in range(40):
        middle = (a + b) / 2
        left = (function(middle) - function(a)).abs() > (function(b) - function(middle)).abs()
        a, b = torch.where(left, a, middle), torch.where(left, middle, b)
    sizes = (function(b) - function(a)).abs()
    steep = (function(a) - function(a - 1e-9)).abs() + (function(b) - function(b + 1e-9)).abs()
    sizes = sizes.where(steep < 1e-3, 0).nan_to_num(0)  # a pole is no jump
    return sizes, a


def pointwise_calls():
    """Torch's own pointwise operations, with x in each place and constants in the others."""
    for name in sorted({key.split("::")[1] for key in torch._C._dispatch_get_all_op_names()}):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is None or torch.Tag.pointwise not in op.tags or op._schema.is_mutable:
            continue
        kinds = [str(arg.type) for arg in op._schema.arguments if not arg.has_default_value()]
        for place in (k for k, kind in enumerate(kinds) if kind == "Tensor"):
            for constant in (0.7, -1.3):

                def call(x, op=op, kinds=kinds, place=place, constant=constant):
                    others = {"Tensor": torch.full_like(x, constant), "int": 2}
                    args = [others.get(kind, constant) for kind in kinds]
                    return op(*args[:place], x, *args[place + 1 :]) + 0 * x

                yield name, call


def test_no_pointwise_operation_is_wrongly_smooth():
    checked = set()
    for name, call in pointwise_calls():
        try:
            program = record(
                lambda t, x, call=call: call(x), vector(0)[0], vector(0.4).expand(2, 3)
            )
        except (RuntimeError, TypeError):  # it takes no floats
            continue
        if program.draws:  # nothing is claimed of a random function
            continue
        kinds = {mark.kind for mark in program.marks(lambda mark: True)}
        if Kind.JUMP not in kinds:
            checked.add(name)
            assert largest_jump(call, -3.1, 3.3, 65)[0].max() < 1e-4, name
        if not kinds & {Kind.JUMP, Kind.KINK}:

            def slope(x, call=call):
                return (call(x + 1e-9) - call(x - 1e-9)) / 2e-9

            line = torch.linspace(-3.1, 3.3, 6401, dtype=F64) + 1e-4
            bends = slope(line).diff().abs().nan_to_num(0, 0, 0)
            around = torch.maximum(bends[:-2], bends[2:])
            tame = slope(line)[1:-2].abs() < 20
            assert not ((bends[1:-1] > 10 * around + 1e-2) & tame).any(), name
    assert len(checked) > 100 and {"sin", "relu", "pow.Tensor_Scalar"} <= checked


UNARY = [
    *(torch.sin, torch.tanh, torch.sigmoid, torch.erf, torch.atan, functional.softplus, torch.neg),
    *(torch.abs, torch.relu, functional.elu, functional.hardtanh, functional.gelu, torch.square),
    *(torch.floor, torch.round, torch.sign, torch.frac, torch.trunc, functional.hardshrink),
    lambda a: a % 1.3,
    lambda a: a.fmod(0.9),
    lambda a: a // 0.8,
    lambda a: a / a.abs(),
    lambda a: a.long().double(),
    lambda a: a.clamp(-0.4, 0.9),
    lambda a: (1 + a * a).log(),
    lambda a: a / (1 + a.abs()),
    lambda a: torch.atan2(a, -torch.ones_like(a)),
    lambda a: vector(0.3, -1, 0.5, 1)[torch.bucketize(a, vector(-0.6, 0.1, 0.8))],
    lambda a: 2 * a - 0.5,
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp),
    lambda a, b: torch.where(a > 0.2, b, -0.5),
    lambda a, b: torch.stack([a, b], -1).amax(-1),
    lambda a, b: b.copysign(a),
    lambda a, b: 1.0 * ((a > 0.1) & (b < 0.6)),
]


def drawn(rng, depth):
    """A random function of one variable and a parameter."""
    if depth == 0:
        scale, moved = rng.choice([-1, 1]) * rng.uniform(0.5, 1.2), rng.uniform(-1, 1)
        return lambda v, k: scale * v + moved * k + 0.11
    a, b = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    if rng.random() < 0.6:
        op = rng.choice(UNARY)
        return lambda v, k: op(a(v, k))
    op = rng.choice(BINARY)
    return lambda v, k: op(a(v, k), b(v, k))


@pytest.mark.parametrize("seed", range(60))
def test_the_claims_for_a_random_function(seed):
    function = drawn(rng := random.Random(seed), rng.randint(1, 3))
    line, found = torch.linspace(-3, 3, 601, dtype=F64), term(lambda t, x: function(x, 0.3), 1)
    values, traits = function(line, 0.3), found.traits
    if traits.degree < INF:
        assert values.diff(int(traits.degree) + 1).abs().max() < 1e-9
    sizes, places = largest_jump(lambda v: function(v, 0.3), -3, 3)
    assert found.rough or sizes.max() < 1e-6
    if not traits.kinks:
        assert values.diff(3).abs().max() < 1e-3
    if traits.whole:
        torch.testing.assert_close(
            found.replay(line[0], line[:, None])[0][:, 0], values, equal_nan=True
        )

    breaks = term(lambda t, x: function(6 * t - 3, 0.3) + 0 * x, 1).breaks
    breaks = 6 * torch.cat([breaks, vector(0, 1)]) - 3
    assert ((places[sizes > 1e-6, None] - breaks).abs().amin(1) < 1e-8).all()


@pytest.mark.parametrize("seed", range(100, 124))
def test_the_gradient_of_log_z_for_a_random_cost(seed):
    function = drawn(rng := random.Random(seed), rng.randint(1, 3))
    z = torch.linspace(-6, 6, 2_000_001, dtype=F64)

    def exact(k, mean):
        return float((-function(mean + z, k).tanh().nan_to_num(0) - z * z / 2).logsumexp(0))

    h, here = 0.01, exact(0.3, 0.1)
    sides = [[exact(0.3 + s * h, 0.1) - here, exact(0.3, 0.1 + s * h) - here] for s in (1, -1)]
    sides = np.array(sides) / [[h], [-h]]
    truth, doubt = sides.mean(0), abs(sides[0] - sides[1]) / 2  # two jumps may meet within h

    def slopes(method, **options):
        k, start = vector(0.3).requires_grad_(), vector(0.1).requires_grad_()
        problem = tp.Problem(None, 1.0, start, (0, 1), terminal=lambda x: function(x, k).tanh())
        log_z = tp.solve(problem, method, **options).log_z + 0 * (k + start).sum()
        return torch.cat(torch.autograd.grad(log_z, [k, start])).numpy()

    assert (abs(slopes(tp.Grid(), tol=1e-3) - truth) < doubt + 0.003).all()
    found = np.array([slopes(tp.Particles(4000, guide=None), dt=0.25, seed=s) for s in range(8)])
    error = found.std(0, ddof=1) / math.sqrt(8)
    assert (abs(found.mean(0) - truth) < 4 * error + doubt + 1e-3).all() and (
        error < 0.05 + doubt
    ).all()
