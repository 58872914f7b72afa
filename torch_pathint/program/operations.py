"""What is known of each tensor operation. One that is not listed here is assumed to jump."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(enum.Enum):
    """The worst that an operation does to a smooth argument."""

    SMOOTH = enum.auto()
    STEEP = enum.auto()  # smooth, but flat on one side or both, so that it can make a short pulse
    POLE = enum.auto()  # smooth wherever it is finite
    KINK = enum.auto()
    JUMP = enum.auto()
    RANDOM = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = _names(
    """clone copy _to_copy _unsafe_view cat stack roll flip repeat index index_select gather take
    embedding unsafe_split squeeze unsqueeze"""
)
LINEAR = MOVES | _names(
    """add sub rsub neg sum mean cumsum trace where masked_fill fill index_put index_add index_copy
    index_fill scatter_add constant_pad_nd diag_embed tril triu block_diag deg2rad rad2deg
    select_backward slice_backward diagonal_backward select_scatter slice_scatter diagonal_scatter
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d avg_pool2d
    _fft_r2c _fft_c2r _fft_c2c"""
)
PRODUCTS = _names("mul mm bmm mv dot vdot convolution linalg_cross _trilinear")
ADDED_PRODUCTS = _names("addcmul addmm addmv addr baddbmm addbmm")
SOLVES = _names("linalg_solve_triangular _linalg_solve_ex")  # linear in all but the matrix
SMOOTH = _names(
    """sin cos sinh cosh sinc asinh atanh acosh erfinv log log2 log10 log1p logaddexp logaddexp2
    logsumexp logcumsumexp lgamma mvlgamma digamma polygamma xlogy special_xlog1py special_entr
    special_ndtri special_log_ndtr special_erfcx i0 special_i1 special_bessel_j0 special_bessel_j1
    special_modified_bessel_i0 special_modified_bessel_i1 lerp pow prod cumprod var mse_loss
    softplus silu gelu mish glu log_sigmoid_forward _softmax _log_softmax native_layer_norm
    native_group_norm native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm
    binary_cross_entropy_with_logits _weight_norm_interface linalg_cholesky_ex cholesky_solve
    linalg_inv_ex _linalg_det linalg_matrix_exp tanh_backward sigmoid_backward silu_backward
    softplus_backward gelu_backward mish_backward log_sigmoid_backward _softmax_backward_data
    _log_softmax_backward_data _scaled_dot_product_flash_attention_for_cpu"""
)
ROOTS = _names("sqrt linalg_vector_norm hypot std _cdist_forward _euclidean_dist")
DIVISORS = {"div": 1, "addcdiv": 2, "reciprocal": 0, "rsqrt": 0}  # the divisor's position
NO_SLOPE = _names("floor_divide heaviside")  # autograd raises for these
STAIRCASES = NO_SLOPE | _names("sign sgn floor ceil round trunc")
_PLAIN_KINKS = ROOTS | _names(
    """asin acos logit amax amin aminmax max min sort topk median kthvalue cummax cummin
    max_pool2d_with_indices special_i0e special_i1e huber_loss smooth_l1_loss"""
)


class Switch(NamedTuple):
    """An operation changes its formula wherever `value` passes one of the sorted `levels`.

    With None they are all the integers.
    """

    value: Tensor
    levels: Tensor | None

    def piece(self, value: Tensor) -> Tensor:
        """How many levels lie below each value, counted from some fixed one."""
        value = value.detach().double().nan_to_num(0, 2.0**60, -(2.0**60))
        if self.levels is None:
            return value.ceil().long()
        return torch.searchsorted(self.levels.detach().double().contiguous(), value.contiguous())

    def level(self, piece: Tensor) -> Tensor:
        """The upper end of each piece."""
        return piece.double() if self.levels is None else self.levels[piece]

    def gap(self) -> Tensor:
        """Functions, on a new last axis, that change sign at the levels."""
        if self.levels is None:
            nearest = self.value.detach().round()  # so that a value held on a level gives zero
            return ((math.pi * (self.value - nearest)).sin() * (1 - 2 * (nearest % 2)))[..., None]
        if len(self.levels) <= 2:
            return self.value[..., None] - self.levels
        upper = self.piece(self.value).clamp(1, len(self.levels) - 1)
        nearest = torch.stack([upper - upper % 2, upper - 1 + upper % 2], -1)  # even, and odd
        return self.value[..., None] - self.levels[nearest]


def _at(value: Tensor, *levels: float) -> Switch:
    return Switch(value, torch.tensor(levels or (0,), dtype=value.dtype, device=value.device))


def _zero(a: Tensor, *_: Any, **__: Any) -> Switch:
    return _at(a)


def _root(a: Tensor, *_: Any) -> Switch:
    return _at(a.abs().sqrt())


def _difference(a: Any, b: Any, *_: Any) -> Switch:
    return _at(a - b)


def _integers(a: Tensor, **_: Any) -> Switch:
    return Switch(a, None)


def _ratio(a: Any, b: Any, **_: Any) -> Switch:
    return Switch(a / b, None)


def _clamp(a: Tensor, *limits: Any) -> Switch:
    gaps = torch.broadcast_tensors(*(a - limit for limit in limits if limit is not None))
    return _at(torch.stack(gaps, -1))


def _table(a: Tensor, levels: Tensor, **options: Any) -> Switch:
    if levels.ndim > 1 or options.get("sorter") is not None:
        return _at(a[..., None] - levels[..., None, :])
    return Switch(a, levels)


def _lead(sign: int) -> Callable[..., Switch]:
    def formula(a: Tensor, dim: Any = (), *_: Any, **__: Any) -> Switch:
        return _at((sign * a).amax(dim, keepdim=True) - sign * a)

    return formula


def _length(a: Tensor, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> Switch:
    if order == 2:
        return _at(torch.linalg.vector_norm(a, dim=dim))
    return _lead(1)(a.abs(), dim or ()) if order == math.inf else _at(a)


Formula = Callable[..., Switch]
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
JUMPS: dict[str, Formula] = {
    **dict.fromkeys((*_COMPARISONS, "threshold"), _difference),
    **dict.fromkeys(("sign", "sgn", "signbit", "heaviside", "atan2"), _zero),
    **dict.fromkeys(("floor", "ceil", "trunc", "frac", "_to_copy"), _integers),
    **dict.fromkeys(("remainder", "fmod", "floor_divide", "div"), _ratio),
    "round": lambda a, decimals=0: Switch(a * 10.0**decimals + 0.5, None),
    "copysign": lambda a, b: _at(b + 0 * a),
    "hardshrink": lambda a, width=0.5: _at(a, -width, width),
    "bucketize": _table,
    "searchsorted": lambda levels, a, **options: _table(a, levels, **options),
}
KINKS: dict[str, Formula] = {
    **dict.fromkeys(("abs", "relu", "leaky_relu", "_prelu_kernel", "elu", "celu"), _zero),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin", "clamp_min", "clamp_max"), _difference),
    **dict.fromkeys(("hardsigmoid", "hardswish"), lambda a: _at(a, -3, 3)),
    "clamp": _clamp,
    "hardtanh": lambda a, low=-1, high=1: _at(a, low, high),
    "softshrink": lambda a, width=0.5: _at(a, -width, width),
}
# Kinks whose value only touches its level.
TOUCHING: dict[str, Formula] = {
    **dict.fromkeys(("amax", "max"), _lead(1)),
    **dict.fromkeys(("amin", "min"), _lead(-1)),
    **dict.fromkeys(("sqrt", "pow"), _root),
    "hypot": lambda a, b: _at(a.hypot(b)),
    "linalg_vector_norm": _length,
}
_RANKS = {"argmax": 1, "argmin": 1, "max": 1, "min": 1, "sort": 1, "topk": 2}  # the axis's position
LOGIC = _names("logical_and logical_or bitwise_and bitwise_or all any prod amin amax min max")
SIGMOIDS = _names("sigmoid tanh erf erfc atan")
WRAPS = _names("remainder fmod atan2")  # jumps between two names of one angle
# Beyond these levels each is within about 1e-6 of its limit.
STEEP: dict[str, Formula] = {
    **dict.fromkeys(("exp", "expm1"), lambda a: _at(a, -14)),
    **dict.fromkeys(("erf", "erfc"), lambda a: _at(a, -3.5, 3.5)),
    "exp2": lambda a: _at(a, -20),
    "sigmoid": lambda a: _at(a, -14, 14),
    "tanh": lambda a: _at(a, -7, 7),
    "atan": lambda a: _at(a, -100, 100),
}


def name_of(op: Any) -> str:
    """The same for an operation's overloads and its in-place form."""
    return op.overloadpacket.__name__.removesuffix("_")


def classify(op: Any, args: Any, kwargs: Any, result: Tensor) -> tuple[Kind, Formula | None]:
    """What an operation does to one of its results, and where, if that is known."""
    name = name_of(op)
    rounds = name == "div" and kwargs.get("rounding_mode") is not None
    linear = name in LINEAR or (op.is_view and op._overloadname != "dtype")
    if not (result.is_floating_point() or result.is_complex()):
        if linear and result.dtype == torch.bool:
            return Kind.JUMP, _zero if name == "_to_copy" else None
        return Kind.JUMP, _ranking(name, args, kwargs) or JUMPS.get(name)
    if linear or name in PRODUCTS | ADDED_PRODUCTS | SOLVES or name in ("complex", "_conj"):
        return Kind.SMOOTH, None
    if result.is_complex() and name not in ("exp", "div", "reciprocal"):  # branch cuts
        return Kind.JUMP, None
    if not rounds and (place := divisor(name, args)) is not None:
        return Kind.POLE, _root if name == "rsqrt" else lambda *args, **_: _at(args[place].real)
    if name == "tan":
        return Kind.POLE, lambda a: _at(a.cos())
    if name in _PLAIN_KINKS or is_root(name, args):
        return Kind.KINK, _ranking(name, args, kwargs) or TOUCHING.get(name)
    if name in SMOOTH:
        return Kind.SMOOTH, None
    if name in STEEP:
        return (Kind.SMOOTH, None) if result.is_complex() else (Kind.STEEP, STEEP[name])
    return (Kind.KINK, KINKS[name]) if name in KINKS else (Kind.JUMP, JUMPS.get(name))


def _ranking(name: str, args: Any, kwargs: Any) -> Formula | None:
    """For an operation that ranks a few entries along one axis: the differences of all pairs."""
    if name not in _RANKS:
        return None
    given = args[_RANKS[name] : _RANKS[name] + 1] or [kwargs.get("dim", -1)]
    if not isinstance(axis := given[0], int) or not args[0].ndim or args[0].shape[axis] > 8:
        return None

    def pairs(a: Tensor, *_: Any, **__: Any) -> Switch:
        first, second = torch.triu_indices(a.shape[axis], a.shape[axis], 1, device=a.device)
        return _at(a.index_select(axis, first) - a.index_select(axis, second))

    return pairs


def divisor(name: str, args: Any) -> int | None:
    """Which argument the operation divides by, if any."""
    if name == "pow" and isinstance(args[0], Tensor) and bool(torch.as_tensor(args[1] < 0).any()):
        return 0
    return DIVISORS.get(name)


def is_root(name: str, args: Any) -> bool:
    """Whether the operation has a kink, or an infinite slope, where its argument is zero."""
    if name == "pow" and isinstance(args[0], Tensor):
        return isinstance(args[1], Tensor) or args[1] % 1 != 0
    return name in ROOTS


def saturates(name: str, args: Any) -> bool:
    """Whether it stays finite as its argument grows, and so turns a pole into a jump."""
    if name == "clamp":
        return len(args) > 2 and args[2] is not None
    bounded = "minimum fmin clamp_max hardtanh hardsigmoid amin min _softmax"
    return name in STEEP or name in bounded.split()


def degree(op: Any, args: Any, degrees: list[float]) -> float:
    """Of a smooth operation's result, as a polynomial, given those of its tensor arguments."""
    name = name_of(op)
    if max(degrees) == 0 or name in LINEAR or op.is_view:
        return max(degrees)
    if name in PRODUCTS:
        return sum(degrees)
    if name in ADDED_PRODUCTS:
        return max(degrees[0], sum(degrees[1:]))
    if name in SOLVES or name == "div":
        place = int(name == "div")
        return math.inf if any(degrees[place : place + 1]) else max(degrees)
    if name == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2):
        return degrees[0] * args[1]
    return math.inf


def _xlog(count: Tensor, chance: Tensor) -> Tensor:
    """count log(chance), with a finite gradient where both are zero."""
    return count * torch.where(count > 0, chance, 1).log()


def _trials(wins: Tensor, trials: Any, chance: Tensor) -> Tensor:
    return _xlog(wins, chance) + _xlog(trials - wins, 1 - chance)


# The log-probability of a discrete draw, given its arguments, up to terms that have no gradient.
DRAWS: dict[str, Callable[..., Tensor]] = {
    "poisson": lambda k, rate, *_, **__: _xlog(k, rate) - rate,
    "binomial": lambda k, count, chance, *_, **__: _trials(k, count.detach(), chance),
    "bernoulli": lambda k, own, chance=None, **_: _trials(k, 1, own if chance is None else chance),
    "multinomial": lambda k, odds, *_, **__: (odds / odds.sum(-1, True)).gather(-1, k).log(),
}
