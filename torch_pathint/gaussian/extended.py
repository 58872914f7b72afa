"""The extended Kalman filter, solved for many steps at once."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pathint.gaussian.linearisation import Linearisation
from torch_pathint.numerics import links
from torch_pathint.numerics.linear_chain import Normal, laws, push
from torch_pathint.numerics.links import Link
from torch_pathint.numerics.matrices import diagonal
from torch_pathint.numerics.scan import each, rows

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
    log_scale: Tensor
    link: Link
    law: Normal

    def part(self, nodes: slice) -> "Stretch":
        x, log_scale, link, law = self
        return Stretch(x[nodes], log_scale[nodes], rows(link, nodes), rows(law, nodes))

    @staticmethod
    def joined(parts: Sequence["Stretch"]) -> "Stretch":
        x, log_scale, *records = zip(*parts, strict=True)
        whole = (each(lambda *fields: torch.cat(fields), *record) for record in records)
        return Stretch(torch.cat(x), torch.cat(log_scale), *whole)

    @property
    def log_z(self) -> Tensor:
        before, link = rows(self.law, slice(-1)), rows(self.link, slice(1, None))
        gains = links.log_tilt(links.unweighted(before.cov, *before), links.weight_of(link))
        return self.log_scale.sum(0) + gains.sum(0)


class Extended(Linearisation):
    """Each step is expanded about the filter's mean before it, and each weight about its forecast.

    That is a recursion, but filtering a window of steps about the last round's means reaches the
    same result in a few parallel rounds. Where they do not pay, the steps are taken singly.
    """

    def run(self, guess: Tensor | None = None, explain: bool = True) -> Stretch:
        """All nodes. A `guess` of the mean saves rounds. With `explain`, NaN raises its cause."""
        steps, x = self.grid.steps, self.model.start.mean.double()
        x, self.check = x.expand(1, 1, *self.model.origin.shape), False
        zero, singly = torch.zeros_like(x), self._explained if explain else self._singly
        nothing = links.unweighted(square := torch.diag_embed(zero), zero, square)
        found = [singly(range(1), Stretch(x, zero, nothing, Normal(zero, square)))]
        guess = x.expand(steps + 1, *x.shape[1:]) if guess is None else guess
        try:
            found.extend(self._in_windows(found[0], guess[:-1]))
        except (ValueError, RuntimeError) as error:  # a guess may leave a function's domain
            _log.info("The extended filter goes on step by step: %s", error)
        for first in range(sum(len(one.x) for one in found), steps + 1, leg := math.isqrt(steps)):
            nodes = range(first, min(first + leg, steps + 1))
            found.append(singly(nodes, found[-1].part(slice(-1, None))))
        return Stretch.joined(found)

    @property
    def _curved(self) -> bool:
        """Whether it matters where the observations are expanded."""
        return self.model.likelihood is not None and not self.model.likelihood.quadratic

    def _explained(self, nodes: range, last: Stretch) -> Stretch:
        """`_singly`, and again with checks if that fails; they would wait for the device."""
        with contextlib.suppress(ValueError):  # a function may refuse NaN
            found = self._singly(nodes, last)
            if (found.x.sum() + found.law.cov.sum() + found.log_scale.sum()).isfinite():
                return found
        self.check = True
        return self._singly(nodes, last)

    def _singly(self, nodes: range, last: Stretch) -> Stretch:
        found = [last]
        for node in nodes:
            found.append(self._step(node, found[-1]))
        return Stretch.joined(found[1:])

    def _step(self, node: int, last: Stretch) -> Stretch:
        x, past = last.x, last.law
        if node:
            link, log_scale = self._move(slice(node - 1, node), x)
        else:
            link, log_scale = self._start(x), x.new_zeros(x.shape[:-1])

        def centred() -> tuple[Tensor, Link, Normal]:
            mean, cov = push(link, past)
            law = Normal(torch.zeros_like(mean), cov)
            return x + mean, link._replace(offset=link.offset - mean), law

        if self._curved and (seen := self._rows(node, node + 1)).stop > seen.start:
            x, link, _ = centred()
        link, log_scale = self._observed((link, log_scale), x, node)
        if node == self.grid.steps and self.model.terminal is not None:
            x, link, _ = centred()
            link, gain = self._finish(link, x)
            log_scale = log_scale + gain
        x, link, law = centred()
        return Stretch(x, log_scale, link, law)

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
                yield found.part(slice(done))
                last = found.part(slice(done - 1, done))
            points, calm = (points + change)[:, done:], settled - done
            first, credit, width = first + done, credit + done, min(widest, width + done)

    def _leading(self, points: Tensor, change: Tensor, spread: Tensor) -> list[int]:
        """How many nodes in a row have settled, and how many are finite."""
        rounding = 30 * torch.finfo(self.model.dtype).eps * points.abs().cummax(1).values
        limit = _SETTLED * spread + rounding
        tests = torch.stack([change.abs() <= limit, (change + limit).isfinite()])
        return tests.movedim(2, 1).flatten(2).all(2).cumprod(1).sum(1).tolist()

    def _round(self, first: int, last: Stretch, x: Tensor, ahead: Tensor) -> tuple[Stretch, Tensor]:
        """The filter about guesses of its mean and forecast, and how far it moves both."""
        before = torch.cat([last.x, x[:-1]])
        move, log_scale = self._move(slice(first - 1, first - 1 + len(x)), before)
        move = move._replace(offset=move.offset + before - ahead)
        link, log_scale = self._observed((move, log_scale), ahead, first)
        link = link._replace(offset=link.offset + ahead - x)
        filtered = laws(link, last.law)
        law = rows(filtered, slice(1, None))
        forecast = push(move, rows(filtered, slice(-1))) if self._curved else law
        return Stretch(x, log_scale, link, law), torch.stack([law.mean, forecast.mean])
