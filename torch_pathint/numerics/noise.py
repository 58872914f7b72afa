"""Seeded random streams. The noise of any step can be drawn again without the steps before it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from torch_pathint.numerics.arrays import count
from torch_pathint.numerics.compilation import Kernel
from torch_pathint.numerics.threefry import normals

Noise = Callable[[int, int], Tensor]
BLOCK = 8  # steps of noise that the compiled generator makes at once
_LANES = 16  # whole vectors only: C++ leaves signed overflow undefined in a scalar tail


def resolve_seed(seed: int | None) -> int:
    """The seed itself or, for None, one drawn from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**62, ()))
    count("seed", seed, least=0)
    return int(seed)


def derive_seed(seed: int, *purpose: int) -> int:
    """A seed whose stream is independent of those for other purposes."""
    return int(np.random.SeedSequence(seed, spawn_key=purpose).generate_state(1, np.uint64)[0] >> 1)


def generator(seed: int, device: torch.device) -> torch.Generator:
    """A private generator."""
    return torch.Generator(device).manual_seed(seed)


def standard_normal(shape: Sequence[int], like: Tensor, stream: torch.Generator) -> Tensor:
    """In the dtype of `like`, but drawn as float32, which is five times as fast."""
    return like.new_empty(shape, dtype=torch.float32).normal_(generator=stream).to(like.dtype)


@contextmanager
def global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generator for a while, since `torch.distributions` can use no other."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def global_state(device: torch.device) -> Tensor:
    """That of the global generator which serves the device."""
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


class TorchNoise:
    """Standard normals from `torch.randn`: best for small jobs, and on a GPU."""

    def __init__(self, seed: int, shape: tuple[int, ...], like: Tensor) -> None:
        self.seed, self.shape, self.like = seed, shape, like
        self.generator = generator(seed, like.device)

    def __call__(self, first: int, steps: int) -> Tensor:
        """The noise of steps `first` to `first + steps - 1`, of shape `(steps, *shape)`."""
        noise = self.like.new_empty(steps, *self.shape, dtype=torch.float32)
        for seed, row in enumerate(noise.unbind(), self.seed + first):
            row.normal_(generator=self.generator.manual_seed(seed))
        return noise.to(self.like.dtype)


class ThreefryNoise:
    """The same service from a compiled counter-based generator: best for large jobs on a CPU."""

    def __init__(self, seed: int, shape: tuple[int, ...], like: Tensor) -> None:
        self.shape, self.size, self.dtype = shape, math.prod(shape), like.dtype
        self.key = torch.from_numpy(np.random.SeedSequence(seed).generate_state(4).view(np.int32))
        self.columns = torch.arange(_LANES * (self.size // _LANES + 1), dtype=torch.int32)
        self.kernel = Kernel(normals, compile=True)
        self.number, self.block = -1, like

    def _rows(self, number: int) -> Tensor:
        if number != self.number:
            self.number, self.block = number, self.key  # frees the last block first
            with torch.no_grad():
                block = self.kernel(self.key, torch.tensor(number, dtype=torch.int32), self.columns)
            block = block[:, : self.size].to(self.dtype)
            self.block = block.view(BLOCK, self.shape[-1], *self.shape[:-1])
        return self.block

    def __call__(self, first: int, steps: int) -> Tensor:
        blocks = range(first - first % BLOCK, first + steps, BLOCK)
        parts = [self._rows(k // BLOCK)[max(0, first - k) : first + steps - k] for k in blocks]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).movedim(1, -1)


class MergedNoise:
    """The same Brownian path as another source gives, in steps that are `factor` times as long."""

    def __init__(self, source: Noise, factor: int) -> None:
        self.source, self.factor = source, factor

    def __call__(self, first: int, steps: int) -> Tensor:
        noise = self.source(first * self.factor, steps * self.factor)
        if self.factor == 1:
            return noise
        return noise.unflatten(0, (steps, -1)).sum(1) / math.sqrt(self.factor)
