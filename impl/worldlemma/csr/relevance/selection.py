"""Which part of the observation to keep. Nothing is dropped without evidence.

A *source* is a channel, or a linear combination of channels. One is kept if rewards or the ends of
episodes depend on it, if actions move it or follow it, or if it is linked to a source that is kept.
What remains runs by itself and affects nothing, so states that differ only there are bisimilar.

Shape letters: N rows, D channels, S sources, K kept sources.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.relevance.dependence import dependence, whitened
from worldlemma.csr.relevance.separation import forecast, leaks, separate
from worldlemma.csr.relevance.series import Regression, Series, standardised

Reason = Literal["reward", "action", "linked", "untested", "dropped"]

LONGEST_DELAY = 64
_MOST_MIXED = 48

_KEEP, _READMIT = 2e-4, 1e-7  # p-values, for each of a source's tests
_NOTICEABLE, _NEGLIGIBLE = 0.05, 0.01  # shares of a variance
_FEWEST_DRAWS = 25
_BLOCK, _FEWEST_BLOCKS = 25, 15
_PARTNERS = 8
_BEFORE, _AROUND = range(-1, LONGEST_DELAY + 1), range(-8, 9)


class Selection(NamedTuple):
    basis: Array
    """(K, D): orthonormal rows that span what is kept. Rows of the identity, unless `mixed`."""
    reasons: tuple[Reason, ...]
    """Why each channel was kept, before any separation."""
    mixed: bool


def select(series: Series, noise: Array, before: Array) -> Selection:
    """Test the channels, and then the sources that can be separated from those that remain.

    Args:
        series: With observations in any fixed units.
        noise: (D,): the sensors' noise in those units, 0 where there is none or it is unknown.
        before: (K, D): the basis so far. What lies outside it returns only on stronger evidence.
    """
    seen = series.observations - series.observations.mean(0)
    identity = np.eye(seen.shape[1])
    search = _Search(series, seen, identity, noise, before)
    reasons = search.run(refine=False)
    basis = identity[search.kept]
    if 1 < len(basis) <= _MOST_MIXED:
        variances, directions = np.linalg.eigh(np.cov(seen @ basis.T, rowvar=False))
        varies = variances > 1e-9 * variances[-1]
        whitening = (directions[:, varies] / np.sqrt(variances[varies])).T @ basis
        if len(whitening) > 1:
            unmixing = separate(series, seen @ whitening.T) @ whitening
            sources = _Search(series, seen, unmixing, noise, before)
            sources.run(refine=True)
            if not sources.kept.all():
                rows = np.vstack([sources.rows[sources.kept], directions[:, ~varies].T @ basis])
                basis = np.linalg.qr(rows.T)[0].T
    shares = np.square(basis).sum(0)
    mixed = bool(np.any(np.abs(shares - shares.round()) > _NEGLIGIBLE))
    reasons = tuple(
        "dropped" if s < _NEGLIGIBLE else r for r, s in zip(reasons, shares, strict=True)
    )
    return Selection(basis if mixed else identity[shares > 0.5], reasons, mixed)


def draws(series: Series, sources: Array) -> Array:
    """About how many independent values (S,) each standardised source (N, S) has shown.

    One for each episode, and one for each two time constants. Lag 0 is left out of those, since
    noise on a value that never moves would count as change.
    """
    lags = np.arange(1, series.order + 2)
    near, *far = (
        np.mean(np.square(sources - series.earlier(sources, lag))[series.ages > 0], 0) / 2
        for lag in lags
    )
    turnover = np.max((far - near) / lags[:-1, None], 0) / (1 - near).clip(0.5)
    turnover = np.where(near > 0.5, 1, turnover.clip(0))
    return np.asarray(np.sum(series.ages == 0) + len(sources) * turnover / 2)


def active_blocks(values: Array) -> Array:
    """Over how many blocks of 25 steps each centred column of (N, S) varies, in effect."""
    energy = np.add.reduceat(values**2, np.arange(0, len(values), _BLOCK))
    return np.asarray(energy.sum(0) ** 2 / (np.sum(energy**2, 0) + 1e-12))


def shapes(sources: Array) -> Array:
    """(S, N, 2): each standardised source (N, S), and its size, which shows even dependence."""
    return np.stack([sources.T, np.abs(sources.T)], -1)


def leading(values: Array) -> Array:
    """Up to eight principal components of centred values (N, ·), to bound the cost of a test."""
    return np.asarray(values @ np.linalg.eigh(values.T @ values)[1][:, -_PARTNERS:])


def products(left: Array, right: Array) -> Array:
    """Each column of `left` (N, ·) times each of `right`."""
    return np.asarray((left[:, :, None] * right[:, None]).reshape(len(left), -1))


def jointly(errors: Array, *partners: Array) -> Array:
    """Errors (N, 1), alone and times each partner (N, ·): a cue or a goal may act only jointly."""
    return np.column_stack([errors, *(errors * leading(each) for each in partners)])


class _Search:
    """Grows the set of kept sources until no test links another to it."""

    def __init__(
        self, series: Series, seen: Array, rows: Array, noise: Array, before: Array
    ) -> None:
        self._series, self._seen = series, seen
        self._separated = self.rows = rows
        self._sources = standardised(seen @ rows.T)
        self._surprises = series.innovations(self._sources)
        # A source was dropped before if the old basis explains little of it.
        old = whitened(seen @ before.T)
        self._was_out = np.square(old.T @ self._sources / len(seen)).sum(0) < 0.5
        self._level = np.where(self._was_out, _READMIT, _KEEP)
        quiet = np.var(seen @ rows.T, 0) <= 2 * np.square(rows * noise).sum(1) + 1e-20
        rare = active_blocks(self._sources) < _FEWEST_BLOCKS
        still = draws(series, self._sources) < _FEWEST_DRAWS
        self._untested = (quiet | rare | still) & ~self._was_out
        self._reasons = np.full(len(rows), "dropped", object)

    @property
    def kept(self) -> Array:
        return np.asarray(self._reasons != "dropped")

    def run(self, *, refine: bool) -> tuple[Reason, ...]:
        series = self._series
        actions = series.history(series.actions)
        rewards = np.zeros((len(actions), 1))
        given = actions.reshape(len(actions), -1)[series.acted]
        rewards[series.acted] = Regression(given, series.rewards[series.acted, None]).residuals
        paid = self._p(jointly(rewards, series.actions), _BEFORE)
        judged = active_blocks(rewards)[0] >= _FEWEST_BLOCKS
        self._keep("reward", paid)
        recent = np.column_stack([leading(actions[:, 0]), leading(actions[:, 1:].sum(1))])
        self._keep("action", self._moved_by(recent))
        self._keep("action", self._p(leading(series.actions), _BEFORE, _NOTICEABLE))
        self._keep("reward", self._p(1.0 * ~series.continues[:, None], range(3)))
        self._close(refine=refine)
        judged = judged and (paid.min() < _READMIT or self._explains(rewards))
        untested = self._untested if judged else ~self._was_out
        self._reasons[untested & ~self.kept] = "untested"
        if refine and untested.any():
            self._refine()
        return tuple(self._reasons)

    def _explains(self, rewards: Array) -> bool:
        """Whether the kept sources together, and their past, bear on the rewards."""
        if not self.kept.any():
            return False
        kept = leading(self._sources[:, self.kept])
        moves = kept - self._series.earlier(kept, 2)
        features = np.column_stack([kept, products(kept, kept), moves, np.abs(moves)])
        return bool(dependence(rewards, features[None], range(-1, 1)).least_p() < _READMIT)

    def _close(self, *, refine: bool) -> None:
        series = self._series
        while self.kept.any() and not self.kept.all():
            kept = self._sources[:, self.kept]
            plain = np.column_stack([kept, np.abs(kept)])
            if self._keep("linked", self._p(plain, _AROUND, _NOTICEABLE)):
                continue
            if refine:
                self._refine()
                kept = standardised(self._seen @ self.rows[self.kept].T)
            fit, rows = forecast(series, kept)
            errors = np.zeros((len(kept), kept.shape[1] + 1))
            errors[rows] = standardised(fit.residuals)
            state, actions = leading(kept), leading(series.actions)
            effects = np.column_stack([errors[:, :-1], products(leading(errors[:, :-1]), actions)])
            found = [
                self._keep("reward", self._p(jointly(errors[:, -1:], state, actions), _BEFORE)),
                self._keep("linked", self._p(errors[:, :-1], range(-1, 8))),
                self._keep("linked", self._p(effects, range(2))),
                self._keep("linked", self._moved_by(np.column_stack([kept, np.abs(kept)]))),
                self._keep("action", self._moved_by(products(state, actions))),
            ]
            if not any(found):
                return

    def _refine(self) -> None:
        kept, sources = self.kept, self._seen @ self._separated.T
        self.rows = self._separated.copy()
        if kept.any() and not kept.all():
            found = leaks(self._series, sources[:, kept], sources[:, ~kept])
            self.rows[kept] -= found @ self._separated[~kept]

    def _p(self, effects: Array, lags: range, floor: float = 0.0) -> Array:
        """For each source not yet kept, the p-value of its link to later `effects` (N, ·)."""
        found, rest = np.ones(len(self.kept)), ~self.kept
        if effects.size and rest.any():
            found[rest] = dependence(effects, shapes(self._sources[:, rest]), lags).least_p(floor)
        return found

    def _moved_by(self, causes: Array) -> Array:
        """The same for a link from earlier `causes` (N, ·) to what is new in each source."""
        found, rest = np.ones(len(self.kept)), ~self.kept
        if causes.size and rest.any():
            surprises = self._surprises.T[rest, :, None]
            found[rest] = dependence(causes, surprises, range(-4, 0)).least_p()
        return found

    def _keep(self, reason: Reason, p: Array) -> bool:
        new = (p < self._level) & ~self.kept
        self._reasons[new] = reason
        return bool(new.any())
