"""The extended Kalman filter, solved for many steps at once."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.numerics.augmented import split_laws
from torch_pathint.numerics.linear_chain import Normal, Split, laws, push
from torch_pathint.numerics.links import Observed
from torch_pathint.numerics.matrices import diagonal
from torch_pathint.numerics.scan import each, joined, rows

_log = logging.getLogger("torch_pathint")
_SETTLED = 1e-7  # a change of the mean, in standard deviations
_NUDGE = 0.03  # likewise
_ROUNDS = 6  # that a window usually takes
_PATIENCE = 30  # rounds without progress
# Costs are counted in single steps. A round costs its overhead, and d^1.5 / rate for each state.
_OVERHEAD = 10
_CPU_RATE, _GPU_RATE = 800, 40_000


class Stretch(NamedTuple):
    """Some nodes: the filter's mean `x`, and the links and the filter's law about it."""

    x: Tensor
    links: Observed
    law: Normal | Split

    def moved(self, shift: Tensor) -> "Stretch":
        """About another `x`."""
        link = self.links.link._replace(offset=self.links.link.offset - shift)
        law = self.law._replace(mean=self.law.mean - shift)
        return Stretch(self.x + shift, self.links._replace(link=link), law)


class Extended(Linearisation):
    """Each step is expanded about the filter's mean before it, and each weight about its forecast.

    That is a recursion, but filtering a window of steps about the last round's means reaches the
    same result in a few parallel rounds. Where they do not pay, the steps are taken singly.
    """

    def run(self, guess: Tensor | None = None, explain: bool = True) -> Stretch:
        """All nodes. A `guess` of the mean saves rounds. With `explain`, NaN raises its cause."""
        steps, x = self.grid.steps, self.model.start.mean.double()
        x, self.check = x.expand(1, 1, *self.model.origin.shape), explain
        begun, self.check = self._first(x), False
        singly = self._explained if explain else self._singly
        found = [singly(range(1), begun)]
        guess = x.expand(steps + 1, *x.shape[1:]) if guess is None else guess
        try:
            found.extend(self._in_windows(found[0], guess[:-1]))
        except (ValueError, RuntimeError) as error:  # a guess may leave a function's domain
            _log.info("The extended filter goes on step by step: %s", error)
        for first in range(sum(len(one.x) for one in found), steps + 1, leg := math.isqrt(steps)):
            nodes = range(first, min(first + leg, steps + 1))
            found.append(singly(nodes, rows(found[-1], slice(-1, None))))
        return each(joined, *found)

    def _first(self, x: Tensor) -> Stretch:
        """The first link, and the law of what it leads from."""
        zero = torch.zeros_like(x)
        first = self._observed((self._start(x), zero[..., 0]), x, 0)
        return Stretch(x, first, Normal(zero, torch.diag_embed(zero)))

    def _push(self, link: Observed, law: Any) -> Normal | Split:
        return push(link.scaled()[0], law)

    def _laws(self, chain: Observed, first: Any) -> Normal | Split:
        return laws(chain.scaled()[0], first)

    @property
    def _curved(self) -> bool:
        """Whether it matters where the observations are expanded."""
        return self.model.likelihood is not None and not self.model.likelihood.quadratic

    def _explained(self, nodes: range, last: Stretch) -> Stretch:
        """`_singly`, and again with checks if that fails; they would wait for the device."""
        with contextlib.suppress(ValueError):  # a function may refuse NaN
            found = self._singly(nodes, last)
            if (found.x.sum() + found.law.cov.sum() + found.links.log_scale.sum()).isfinite():
                return found
        self.check = True
        return self._singly(nodes, last)

    def _singly(self, nodes: range, last: Stretch) -> Stretch:
        found = [last]
        for node in nodes:
            found.append(self._step(node, found[-1]))
        return each(joined, *found[1:])

    def _step(self, node: int, last: Stretch) -> Stretch:
        x, found, past = last

        def centred(found: Observed) -> Stretch:
            law = self._push(found, past)
            return Stretch(x, found, law).moved(law.mean)

        if node:
            link, log_scale = self._move(slice(node - 1, node), x)
            if self._curved and (seen := self._rows(node, node + 1)).stop > seen.start:
                x, (link, *_), _ = centred(Observed.nowhere(link, 0))
            found = self._observed((link, log_scale), x, node)
        if node == self.grid.steps and self.model.terminal is not None:
            x, found, _ = centred(found)
            link, gain = self._finish(found.link, x)
            found = found._replace(link=link, log_scale=found.log_scale + gain)
        return centred(found)

    def _in_windows(self, last: Stretch, guess: Tensor) -> Iterator[Stretch]:
        """The nodes from 1 on as they settle, for as long as that is cheaper than single steps.

        The window slides past what has settled. Each round is paid from a `credit`, to which each
        settled node adds one step.
        """
        rate = _GPU_RATE if guess.is_cuda else _CPU_RATE
        node_cost = self.model.origin.numel() * self.model.dim**0.5 / rate
        windows = max(1, round(len(guess) * node_cost / (_ROUNDS * _OVERHEAD)))
        width = widest = math.ceil(len(guess) / windows)
        if _ROUNDS * (cost := _OVERHEAD + node_cost * width) > width:
            return
        credit, first = min(len(guess), _PATIENCE * cost), 1
        points, calm = guess.expand(2, *guess.shape)[:, :0], 0  # so many had settled a round ago
        while first < len(guess) and credit > 0 and width > _OVERHEAD:
            fresh = guess[first + (old := points.shape[1]) : first + width]
            points = torch.cat([points, fresh.expand(2, *fresh.shape)], 1)
            found, change = self._round(first, last, *points)
            credit -= _OVERHEAD + node_cost * len(found.x)
            spread = diagonal(found.law.cov).detach().abs().sqrt()
            settled, finite = self._leading(points, change, spread)
            if finite < len(found.x):  # the whole round is dropped, or gradients would be NaN
                width = finite // 2
                points, calm = points[:, :width], min(calm, width)
                continue
            done = settled
            if change.requires_grad:
                # Derivatives settle at the pace of the values, and a round later. So values that
                # are right from the first, as at a point of symmetry, must be made to settle too.
                done, settled = min(calm, settled), min(old, settled)
                spread[:old] = 0
                change = change + _NUDGE * spread * torch.linspace(1, 2, spread.shape[-1]).to(
                    spread
                )
            if done:
                yield rows(found, slice(done))
                last = rows(found, slice(done - 1, done))
            points, calm = (points + change)[:, done:], settled - done
            first, credit, width = first + done, credit + done, min(widest, width + done)

    def _leading(self, points: Tensor, change: Tensor, spread: Tensor) -> list[int]:
        """How many nodes in a row have settled, and how many are finite."""
        rounding = 30 * torch.finfo(self.model.resolution).eps * points.abs().cummax(1).values
        limit = _SETTLED * spread + rounding
        tests = torch.stack([change.abs() <= limit, (change + limit).isfinite()])
        return tests.movedim(2, 1).flatten(2).all(2).cumprod(1).sum(1).tolist()

    def _round(self, first: int, last: Stretch, x: Tensor, ahead: Tensor) -> tuple[Stretch, Tensor]:
        """The filter about guesses of its mean and forecast, and how far it moves both."""
        before = torch.cat([last.x, x[:-1]])
        move, log_scale = self._move(slice(first - 1, first - 1 + len(x)), before)
        move = move._replace(offset=move.offset + before - ahead)
        found = self._observed((move, log_scale), ahead, first)
        found = found._replace(link=found.link._replace(offset=found.link.offset + ahead - x))
        filtered = self._laws(found, last.law)
        forecast = law = rows(filtered, slice(1, None))
        if self._curved:
            forecast = self._push(Observed.nowhere(move, 0), rows(filtered, slice(-1)))
        return Stretch(x, found, law), torch.stack([law.mean, forecast.mean])


class WideExtended(Extended):
    """The same filter, with the start's spread kept apart from the noise as in `Augmented`."""

    def _first(self, x: Tensor) -> Stretch:
        first, self.source = self.opening(x)
        mean, root = self.source
        return Stretch(x, first, Split(mean, torch.zeros_like(root), root))

    def _push(self, link: Observed, law: Split) -> Split:
        link, law = (each(lambda field: field[None], record) for record in (link, law))
        return rows(self._laws(link, law), 1)

    def _laws(self, chain: Observed, first: Split) -> Split:
        return split_laws(chain, first, self.costs)
