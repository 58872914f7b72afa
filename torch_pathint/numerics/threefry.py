"""Normal variates from a counter-based generator, in operations that compile to vector code.

The bits are Threefry-4x32-13 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy
as 1, 2, 3", 2011), whose authors found no statistical flaw from 12 rounds on. Words are int32
tensors whose arithmetic wraps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_PARITY = 0x1BD11BDA


def _rotate(word: Tensor, bits: int) -> Tensor:
    return (word << bits) | ((word >> (32 - bits)) & ((1 << bits) - 1))


def threefry(key: Sequence[Tensor], counter: Sequence[Any]) -> list[Tensor]:
    """Four random words for each counter of four words, under a key of four words."""
    keys = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ _PARITY]
    a, b, c, d = (keys[i] + counter[i] for i in range(4))
    for done in range(1, 14):
        first, second = _ROTATIONS[(done - 1) % 8]
        a, c = a + b, c + d
        b, d = _rotate(d, second) ^ c, _rotate(b, first) ^ a
        if done % 4 == 0:
            j = done // 4
            a, b, c = a + keys[j % 5], b + keys[(j + 1) % 5], c + keys[(j + 2) % 5]
            d = d + (keys[(j + 3) % 5] + j)
    return [a, d, c, b]  # each round swaps b and d, and there was an odd number


def _polynomial(x: Tensor, *coefficients: float) -> Tensor:
    value = torch.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def box_muller(radial: Tensor, angular: Tensor) -> list[Tensor]:
    """Two float32 standard normals from two words. They reach 6.66 standard deviations.

    The arguments' ranges are known, so short series give the logarithm, sine and cosine to
    float32 accuracy in half the time that the general routines take.
    """
    bits = (radial.float().abs() + 0.5).view(torch.int32)  # 2^31 u, for a uniform u
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between 1/sqrt(2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).view(torch.float32)
    z = (mantissa - 1) / (mantissa + 1)
    log_mantissa = z * _polynomial(z * z, 2, 2 / 3, 2 / 5, 2 / 7)
    radius = ((31 - exponent).float() * 1.3862943611198906 - 2 * log_mantissa).sqrt()  # 2 log 2

    half = angular.float() * 7.314590396335798e-10  # pi / 2^32, giving half the angle
    square = half * half
    sin = half * _polynomial(square, 1, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880, -1 / 39916800)
    cos = _polynomial(square, 1, -1 / 2, 1 / 24, -1 / 720, 1 / 40320, -1 / 3628800, 1 / 479001600)
    return [radius * (cos * cos - sin * sin), radius * (2 * sin * cos)]


def normals(key: Tensor, block: Tensor, columns: Tensor) -> Tensor:
    """Normals `(8, columns)`, each a function of the key, the block's number and its position.

    One loop over columns fills all rows, so each thread makes the noise that it will use.
    """
    rows = []
    for half in range(2):
        a, b, c, d = threefry(key.unbind(), (columns, block, half, 0))
        rows += [*box_muller(a, b), *box_muller(c, d)]
    return torch.stack(rows)
