"""Tests over a mesh: linear models at every place, with permutations that allow for all at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import orth

from ctatlas.model.errors import InputError
from ctatlas.model.grid import Array

#: So many values are held for a batch of permutations.
_BATCH_VALUES = 4_000_000
_EXPLAINED = 0.95


@dataclass(frozen=True, eq=False)
class Effect:
    """The effect of one covariate at each place."""

    #: The change for one unit of the covariate, with the others held.
    slopes: Array
    t: Array
    #: The chance, if there were no effect, of so large a t anywhere.
    p: Array
    #: The chance of so large an effect over all places together.
    p_overall: float


def _less(values: Array, basis: Array) -> Array:
    return np.asarray(values - basis @ (basis.T @ values))


def _design(covariate: Array, others: Array) -> tuple[Array, Array]:
    """The part of the covariate that the others leave, and a basis of those; all have mean zero."""
    basis, others = np.zeros((len(covariate), 0)), others[:, np.ptp(others, axis=0) > 0]
    if others.shape[1]:
        basis = orth((others - others.mean(axis=0)) / others.std(axis=0), 1e-8)
    own = _less(covariate - covariate.mean(), basis)
    if len(covariate) < basis.shape[1] + 4:
        raise InputError(f"{len(covariate)} subjects are too few for this test. Add more.")
    if np.linalg.norm(own) <= 1e-8 * np.linalg.norm(covariate):
        raise InputError(
            "It does not vary, or only with what is adjusted for. Test another column."
        )
    return own, basis


def slopes_of(values: Array, covariate: Array, others: Array) -> Array:
    """The least-squares change in `values` [subject, ...] for one unit of the covariate."""
    own, _ = _design(covariate, others)
    return np.asarray(np.tensordot(own / (own @ own), values, 1))


def _explained(units: Array, directions: Array, orders: Array) -> Array:
    """[order, place]: the share of what the other directions leave that the first explains."""
    turned = directions[orders].transpose(2, 0, 1).astype(np.float32)
    shares = np.square(turned.reshape(-1, len(units)) @ units).reshape(*turned.shape[:2], -1)
    if len(shares) > 1:
        shares[0] /= np.maximum(1 - shares[1:].sum(axis=0), 1e-6)
    return np.asarray(shares[0])


def effect_of(values: Array, covariate: Array, others: Array, permutations: int) -> Effect:
    """Regress `values` [subject, place] on the covariate, adjusted for `others` [subject, column].

    The residuals of the model without the covariate are permuted (Freedman and Lane), and each t is
    compared with the largest over all places, which holds the family-wise error rate.
    """
    own, basis = _design(covariate, others)
    rests = _less(values - values.mean(axis=0), basis)
    lengths = np.linalg.norm(rests, axis=0)
    units = (rests / np.where(lengths > 1e-6, lengths, np.inf)).astype(np.float32)
    directions, count = np.column_stack([own / np.linalg.norm(own), basis]), len(values)
    observed = _explained(units, directions, np.arange(count)[None])[0]
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(count), (permutations, 1)), axis=1)
    size = _BATCH_VALUES // (directions.shape[1] * units.shape[1]) + 1
    peaks, means = [], []
    for at in range(0, permutations, size):
        explained = _explained(units, directions, orders[at : at + size])
        peaks.append(explained.max(axis=1))
        means.append(explained.mean(axis=1))

    def chance(permuted: list[Array], found: Array) -> Array:
        # An order that only swaps subjects of one group is a tie, whatever the rounding.
        below = np.searchsorted(np.sort(np.concatenate(permuted)), found * (1 - 1e-4))
        return np.asarray((1 + permutations - below) / (1 + permutations))

    slopes, freedom = own @ rests / (own @ own), count - basis.shape[1] - 2
    t = np.sign(slopes) * np.sqrt(freedom * observed / np.maximum(1 - observed, 1e-6))
    return Effect(slopes, t, chance(peaks, observed), float(chance(means, observed.mean())))


@dataclass(frozen=True)
class Distance:
    """How far one subject lies from a population that it is not part of."""

    #: In standard deviations, over the leading modes.
    mahalanobis: float
    #: The length of what those modes cannot make.
    residual: float


class Population:
    """Members' values [member, value], scaled so that a length is a root mean square."""

    def __init__(self, members: Array) -> None:
        self._mean = members.mean(axis=0)
        self._offsets = members - self._mean
        self._products = self._offsets @ self._offsets.T
        squares = np.linalg.eigvalsh(self._products)[::-1].clip(0)
        enough = int(np.searchsorted(squares.cumsum(), _EXPLAINED * squares.sum())) + 1
        #: The later modes of a small cohort are too poorly known to measure with.
        self.modes = max(min(enough, len(members) // 3), 1)
        #: Each member's distance from the others.
        self.own = [self._left_out(n) for n in range(len(members))]

    def _distance(self, among: Array, products: Array, square: float) -> Distance:
        """From inner products alone: among the members, with the subject, and its own."""
        means, mean = among.mean(axis=0), among.mean()
        centred = among - means - means[:, None] + mean
        squares, mixes = (part[..., -self.modes :] for part in np.linalg.eigh(centred))
        squares = np.maximum(squares, 1e-12)
        amounts = mixes.T @ (products - means - products.mean() + mean) / np.sqrt(squares)
        rest = square - 2 * products.mean() + mean - amounts @ amounts
        return Distance(
            float(np.sqrt((len(among) - 1) * (amounts**2 / squares).sum())),
            float(np.sqrt(max(rest, 0))),
        )

    def _left_out(self, member: int) -> Distance:
        others, products = np.arange(len(self._products)) != member, self._products
        return self._distance(
            products[np.ix_(others, others)], products[member, others], products[member, member]
        )

    def distance(self, values: Array) -> Distance:
        """Of a subject who is not a member."""
        offset = values - self._mean
        return self._distance(self._products, self._offsets @ offset, float(offset @ offset))

    def percentiles(self, distance: Distance) -> tuple[float, float]:
        """The percentage of the other members who lie nearer, by each of the two measures."""
        others = [one for one in self.own if one is not distance]
        return (
            100 * float(np.mean([one.mahalanobis < distance.mahalanobis for one in others])),
            100 * float(np.mean([one.residual < distance.residual for one in others])),
        )
