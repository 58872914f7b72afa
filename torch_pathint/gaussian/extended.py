"""The extended Kalman filter, solved for many steps at once."""

import contextlib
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

_SETTLED = 1e-7  # a change of the mean, in standard deviations
_OVERHEAD = 10  # of a round, in single steps
_ROUNDS = 6  # that a window usually takes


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
        zero = torch.zeros_like(x)
        nothing = links.unweighted(square := torch.diag_embed(zero), zero, square)
        found = [self._singly(range(1), Stretch(x, zero, nothing, Normal(zero, square)), explain)]
        guess = x.expand(steps + 1, *x.shape[1:]) if guess is None else guess
        with contextlib.suppress(ValueError, RuntimeError):  # a guess may leave a function's domain
            found.extend(self._in_windows(found[0], guess[:-1]))
        for first in range(sum(len(one.x) for one in found), steps + 1, leg := math.isqrt(steps)):
            nodes = range(first, min(first + leg, steps + 1))
            found.append(self._singly(nodes, found[-1].part(slice(-1, None)), explain))
        return Stretch.joined(found)

    @property
    def _curved(self) -> bool:
        """Whether it matters where the observations are expanded."""
        return self.model.likelihood is not None and not self.model.likelihood.quadratic

    def _singly(self, nodes: range, last: Stretch, explain: bool) -> Stretch:
        if explain:  # checks wait for the device, so they come only after a failure
            with contextlib.suppress(ValueError):  # a function may refuse NaN
                whole = self._singly(nodes, last, False)
                if (whole.x.sum() + whole.law.cov.sum() + whole.log_scale.sum()).isfinite():
                    return whole
            self.check = True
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
        """The nodes from 1 on as they settle, for as long as that is cheaper than single steps."""
        work = self.model.origin.numel() * self.model.dim**0.5 / (4e4 if guess.is_cuda else 800)
        windows = max(1, round(len(guess) * work / (_ROUNDS * _OVERHEAD)))
        width = widest = math.ceil(len(guess) / windows)
        credit = min(len(guess), 5 * _ROUNDS * (_OVERHEAD + work * width))
        if _ROUNDS * (_OVERHEAD + work * width) > width:
            return
        first, calm, points = 1, 0, guess.expand(2, *guess.shape)[:, :0]
        while first < len(guess) and credit > 0 and width > _OVERHEAD:
            fresh = guess[first + points.shape[1] : first + width]
            points = torch.cat([points, fresh.expand(2, *fresh.shape)], 1)
            found, change = self._round(first, last, *points)
            credit -= _OVERHEAD + work * len(found.x)
            rounding = 30 * torch.finfo(self.model.dtype).eps * points.abs().cummax(1).values
            scale = _SETTLED * diagonal(found.law.cov).abs().sqrt() + rounding
            tests = torch.stack([change.abs() <= scale, (change + scale).isfinite()])
            settled, finite = tests.movedim(2, 1).flatten(2).all(2).cumprod(1).sum(1).tolist()
            if finite < len(found.x):  # the whole round is dropped, or gradients would be NaN
                width = finite // 2
                points, calm = points[:, :width], min(calm, width)
                continue
            done = min(calm, settled) if change.requires_grad else settled  # derivatives lag
            if done:
                yield found.part(slice(done))
                last = found.part(slice(done - 1, done))
            points, calm = (points + change)[:, done:], settled - done
            first, credit, width = first + done, credit + done, min(widest, width + done)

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
