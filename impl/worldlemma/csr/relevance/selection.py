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
from worldlemma.csr.relevance.dependence import NEAR, dependence, interaction, together, whitened
from worldlemma.csr.relevance.evidence import is_spread, is_testable
from worldlemma.csr.relevance.features import (
    bins,
    jointly,
    leading,
    products,
    quadratics,
    shapes,
    traces,
)
from worldlemma.csr.relevance.separation import forecast, leaks, separate
from worldlemma.csr.relevance.series import Regression, Series, ridge, standardised

Reason = Literal["reward", "action", "linked", "untested", "dropped"]

_MOST_MIXED = 48

_KEEP, _READMIT = 2e-4, 1e-7  # p-values, for each of a source's tests
_SUSPECT = 1e-2  # p-value, for all the sources that would be dropped
_NOTICEABLE = 0.05  # share of a variance
# The spread over the noise below which a source is too faint to judge. Separation seeks out what
# looks independent, and in a body of many joints some faint combination always does.
_CLEAR_CHANNEL, _CLEAR_SOURCE = 2**0.5, 3.0
_BEFORE, _AROUND, _NOW = range(-1, NEAR), range(-8, 9), range(-1, 1)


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
    search = _Search(series, seen, identity, noise * _CLEAR_CHANNEL, before)
    reasons = search.run(refine=False)
    basis = identity[search.kept]
    if 1 < len(basis) <= _MOST_MIXED and not search.suspicious:
        basis = _unmixed(series, seen, basis, noise, before)
    shares = np.square(basis).sum(0)
    chosen = shares > 0.5
    mixed = bool(chosen.sum() != len(basis) or np.abs(shares - chosen).max() > _NOTICEABLE)
    used = shares > 1e-12 if mixed else chosen
    reasons = tuple(r if kept else "dropped" for r, kept in zip(reasons, used, strict=True))
    return Selection(basis if mixed else identity[chosen], reasons, mixed)


def _unmixed(series: Series, seen: Array, basis: Array, noise: Array, before: Array) -> Array:
    """`basis`, without any distractors that can be separated from within it."""
    variances, directions = np.linalg.eigh(np.cov(seen @ basis.T, rowvar=False))
    varies = variances > 1e-9 * variances[-1]
    whitening = (directions[:, varies] / np.sqrt(variances[varies])).T @ basis
    if len(whitening) < 2:
        return basis
    unmixing = separate(series, seen @ whitening.T) @ whitening
    sources = _Search(series, seen, unmixing, noise * _CLEAR_SOURCE, before)
    sources.run(refine=True)
    if sources.kept.all():
        return basis
    rows = np.vstack([sources.rows[sources.kept], directions[:, ~varies].T @ basis])
    return np.asarray(np.linalg.qr(rows.T)[0].T)


class _Search:
    """Grows the set of kept sources until no test links another to it.

    Attributes:
        suspicious: Whether the rest bear on the rewards together, each too weakly to be named.
    """

    def __init__(
        self, series: Series, seen: Array, rows: Array, faint: Array, before: Array
    ) -> None:
        self._series, self._seen = series, seen
        self._separated = self.rows = rows
        self._sources = standardised(seen @ rows.T)
        self._surprises = series.innovations(self._sources)
        # A source was dropped before if the old basis explains little of it.
        values, old = seen @ rows.T, whitened(seen @ before.T)
        self._was_out = np.square(old.T @ values / len(seen)).sum(0) < 0.5 * values.var(0)
        self._level = np.where(self._was_out, _READMIT, _KEEP)
        quiet = values.var(0) <= np.square(rows * faint).sum(1) + 1e-20
        self._untested = (quiet | ~is_testable(series, self._sources)) & ~self._was_out
        self._unexplained, self.suspicious = series.rewards[:, None], False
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
        self._keep("reward", paid)
        recent = np.column_stack([leading(actions[:, 0]), leading(actions[:, 1:].sum(1))])
        self._keep("action", self._moved_by(recent))
        self._keep("action", self._p(leading(series.actions), _BEFORE, _NOTICEABLE))
        self._keep("reward", self._p(1.0 * ~series.continues[:, None], range(3)))
        self._close(refine=refine)
        judged = is_spread(np.hstack([rewards, self._unexplained])).all() and not self.suspicious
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
        return bool(dependence(rewards, features[None], _NOW).least_p() < _READMIT)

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
            if not (any(found) or self._keep("reward", self._subtly_paid(kept, fit))):
                return

    def _subtly_paid(self, kept: Array, fit: Regression) -> Array:
        """Dearer tests of what a better `fit` leaves of the rewards, before the rest is dropped."""
        series, rest = self._series, self._sources[:, ~self.kept]
        state, actions, rows = leading(kept), leading(series.actions), series.continues
        paid, present = series.rewards[rows, None], quadratics(np.hstack([kept, actions]))[rows]
        self._unexplained = errors = np.zeros((len(kept), 1))
        errors[rows] = ridge(np.hstack([present, paid - fit.residuals[:, -1:]]), paid)[1]
        joint, cells = jointly(errors, state, actions), bins(rest)
        plain = dependence(joint, shapes(rest), range(1)).least_p()
        self.suspicious = together(plain[~self._was_out[~self.kept]].clip(_KEEP)) < _SUSPECT
        tests = [
            (np.hstack([errors, np.abs(errors)]), cells),  # of any shape, in mean or spread
            (errors * np.hstack(list(bins(state) - 0.5)), cells),  # only where it meets the state
            (joint, traces(series, rest)),  # long afterwards
        ]
        p = [dependence(effects, sources, _NOW).least_p() for effects, sources in tests]
        found = np.ones(len(self.kept))
        found[~self.kept] = np.min([plain, *p, interaction(jointly(errors, actions), rest)], 0)
        return found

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
