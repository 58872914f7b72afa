"""The processes that share a job, through `torch.distributed`."""

import atexit
import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_pathint.numerics.noise import derive_seed

T = TypeVar("T")
_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _group(tensor: Tensor | None = None) -> Any:
    """The group that carries a tensor, or objects. NCCL alone cannot carry what is on the CPU."""
    if (tensor is not None and not tensor.is_cpu) or "cpu:" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _cpu_groups[dist.group.WORLD]


@dataclass(frozen=True)
class Processes:
    """Every process must make the same calls in the same order. Alone, they cost nothing."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, distributed: bool) -> "Processes":
        """The default group, which is started here if `torchrun` has described one."""
        if distributed and not dist.is_initialized() and "WORLD_SIZE" in os.environ:
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        shared = distributed and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if shared else cls()

    def share(self, count: int, least: int = 1) -> int:
        """How many each process takes; all take the same."""
        return max(least, math.ceil(count / self.size))

    def seed(self, seed: int) -> int:
        """A seed whose stream is independent of those of the other processes."""
        return seed if self.size == 1 else derive_seed(seed, self.rank, self.size, 0)

    def only_first(self, value: T, others: Any = None) -> T:
        return others if self.rank else value

    def collect(self, value: T) -> list[T]:
        """Each process's value. Tensors arrive on the CPU."""
        if self.size == 1:
            return [value]
        found: list[Any] = [None] * self.size
        dist.all_gather_object(found, tree_map_only(Tensor, lambda t: t.cpu(), value), _group())
        return found

    def from_first(self, make: Callable[[], T]) -> T:
        """What the function returns or raises in the first process, which alone calls it."""
        with self.together():
            value = None if self.rank else make()
        return self.collect(value)[0]  # type: ignore[return-value]

    def stack(self, value: Tensor) -> Tensor:
        """Each process's tensor, along a new first axis, without gradient."""
        found = value.new_empty(self.size, *value.shape)
        if self.size == 1:
            return found.copy_(value.detach())
        dist.all_gather(list(found), value.detach().contiguous(), _group(value))
        return found

    def average(self, values: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes."""
        if self.size > 1:
            flat = torch.cat([value.flatten() for value in values])
            dist.all_reduce(flat, group=_group(flat))
            for value, part in zip(values, flat.split([v.numel() for v in values]), strict=True):
                value.copy_(part.view_as(value) / self.size)

    def log_mean(self, log_z: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the mean Z, and each process's share of it.

        As in `DistributedDataParallel`, the gradient is meant to be averaged over the processes.
        """
        every = self.stack(log_z)
        shares = every.softmax(0)
        change = (self.size * shares[self.rank] * (log_z - log_z.detach())).nan_to_num(0)
        return every.logsumexp(0) - math.log(self.size) + change, shares

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises in any process, the same error is raised in all."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        dist.all_reduce(failures := torch.tensor(int(failure is not None)), group=_group())
        if failures:
            rank, first = next(pair for pair in enumerate(self.collect(failure)) if pair[1])
            raise failure if rank == self.rank else first  # type: ignore[misc]


ALONE = Processes()
