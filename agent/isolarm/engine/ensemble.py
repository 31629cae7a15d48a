"""Puts detectors' scores on one scale, and combines them.

That scale is the vote: -log10 of the chance that a normal row scores as high, so 2 is one row in
a hundred and 3 is one in a thousand.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, field_serializer, model_validator

from isolarm.api import Detector, Floats
from isolarm.api.detectors import CheckedDetector
from isolarm.registry import PluginSpec, create_spec_validator
from isolarm.util.arrays import as_finite_matrix, normalize_weights

CombineRule = Literal["mean", "median", "max", "vote"]

MemberSpec = PluginSpec[Detector, Detector.Options]

FOLDS = 5
CALIBRATION_ROWS = 2048
DEFAULT_MEMBERS: list[Any] = [
    "iforest",
    "knn",
    # A wide view still sees anomalies that have a few of their own kind among the training rows.
    {"type": "knn", "k": 50, "distance": "mean", "max_rows": 4096},
]


class TailCalibrator:
    """Turns scores into votes, given the scores of rows that the model was not fitted on.

    Up to the `top` largest of those it counts. Beyond, it follows an exponential fitted to them.
    """

    def __init__(self, reference: Floats, top: int = 4) -> None:
        ordered = np.sort(reference)
        count = len(ordered)
        top = min(top, count - 1)
        self._scores = ordered[: count - top]
        at_or_above = count - ordered.searchsorted(self._scores)
        self._votes = np.log10((count + 1) / (at_or_above + 1))
        self._knee = knee = float(self._scores[-1])
        self._knee_vote = math.log10((count + 1) / (top + 1))
        excess = float(ordered[count - top :].sum() - top * knee) / max(top, 1)
        # The small terms keep a run of equal scores from making any excess at all a certainty.
        slope = excess + 0.02 * abs(knee) + 0.001 * abs(float(ordered[-1])) + 0.0001
        self._decade = slope * math.log(10)

    def __call__(self, scores: Floats) -> Floats:
        beyond = self._knee_vote + (scores - self._knee) / self._decade
        return np.where(scores > self._knee, beyond, np.interp(scores, self._scores, self._votes))


def _fit_robust_tail(scores: Floats) -> TailCalibrator:
    top = min(max(4, len(scores) // 10), len(scores) - 1)
    knee = np.sort(scores)[-top - 1]
    excess = scores[scores > knee] - knee
    # Four medians out, an exponential has shed all but 6% of its mean.
    return TailCalibrator(
        np.minimum(scores, knee + 4 * np.median(excess)) if len(excess) else scores, top
    )


def combine_votes(
    votes: Floats, rule: CombineRule = "mean", weights: Sequence[float] | None = None, k: int = 2
) -> Floats:
    """One vote a row, from `votes` with a column a detector.

    `vote` gives the level that at least `k` detectors reach. `mean` and `median` are weighted;
    the other rules only leave out detectors that weigh nothing.
    """
    shares = np.ones(votes.shape[1]) if weights is None else np.asarray(weights, np.float64)
    votes, shares = votes[:, shares > 0], shares[shares > 0] / shares.sum()
    if rule == "mean":
        # Adding in order, unlike a matrix product, rounds the same way for any number of rows.
        mean: Floats = (votes * shares).cumsum(axis=1)[:, -1].copy()
        return mean
    order = np.argsort(-votes, axis=1)
    descending = np.take_along_axis(votes, order, axis=1)
    if rule == "median":
        cumulative_weights, rows = shares[order].cumsum(axis=1), np.arange(len(votes))
        upper, lower = ((cumulative_weights > 0.5 + side).argmax(axis=1) for side in (-1e-9, 1e-9))
        median: Floats = (descending[rows, upper] + descending[rows, lower]) / 2
        return median
    return descending[:, 0 if rule == "max" else min(k, len(shares)) - 1].copy()


def learn_weights(votes: Floats, anomalous: ArrayLike) -> list[float]:
    """Weights for the mean, by a logistic regression in which none may be negative.

    Both classes count the same, and a few labels move the weights little from equal.
    """
    labels = np.asarray(anomalous, bool)
    if labels.shape != (len(votes),) or labels.all() or not labels.any():
        raise ValueError("weights are learnt from one label a row, some normal and some not")
    evidence = np.minimum(votes, 6.0)
    balance = np.where(labels, 0.5 / labels.sum(), 0.5 / (~labels).sum())
    evidence -= balance @ evidence
    regularization = 0.5 / min(labels.sum(), (~labels).sum())
    rate = 1 / (0.25 * (balance @ np.square(evidence).sum(axis=1) + 1) + regularization)
    weights, bias = np.ones(votes.shape[1]), 0.0
    for _ in range(500):
        errors = balance * (0.5 + 0.5 * np.tanh((evidence @ weights + bias) / 2) - labels)
        slope = errors @ evidence + regularization * (weights - weights.mean())
        weights, bias = np.maximum(weights - rate * slope, 0), bias - rate * errors.sum()
    return [float(share) for share in normalize_weights(weights)]


class Ensemble(CheckedDetector):
    """Several detectors' votes, combined. A vote of 2 is one normal row in 100, 3 one in 1,000."""

    class Options(CheckedDetector.Options):
        members: list[Annotated[MemberSpec, create_spec_validator("detector")]] = Field(
            DEFAULT_MEMBERS, min_length=1, validate_default=True
        )
        """The detectors, each a name or a mapping of its `type` and options."""
        combine: CombineRule = "mean"
        """How to join their votes; `vote` gives the level that `k` of them reach."""
        k: int = Field(2, ge=1)
        """How many members must agree, for `vote`."""
        weights: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None = None
        """One for each member; by default they count the same."""

        @model_validator(mode="after")
        def _check_against_members(self) -> Self:
            weights = self.weights
            if weights is not None and (len(weights) != len(self.members) or not any(weights)):
                raise ValueError(f"weights must be {len(self.members)} numbers, not all zero")
            if self.combine == "vote" and self.k > len(self.members):
                raise ValueError(f"k is {self.k}, but there are {len(self.members)} members")
            return self

        @field_serializer("members")
        def _serialize_members(self, members: list[MemberSpec]) -> list[dict[str, Any]]:
            return [{**each.options.model_dump(), "type": each.name} for each in members]

    options: Options
    members: list[Detector]

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.weights = options.weights

    def _fit(self, rows: Floats) -> None:
        order = np.random.default_rng(self.options.seed % 2**64).permutation(len(rows))
        fold_size = min(math.ceil(len(rows) / FOLDS), CALIBRATION_ROWS)
        starts = range(0, min(len(rows), CALIBRATION_ROWS), fold_size)
        folds = [order[start : start + fold_size] for start in starts]
        self.members = [
            choice.create(seed=self.options.seed + choice.options.seed)
            for choice in self.options.members
        ]
        # A model flatters the rows that it was fitted on, so it is calibrated on others.
        held_out_scores: list[list[Floats]] = [[] for _ in self.members]
        for fold in folds:
            rest = np.delete(rows, fold, axis=0) if len(rows) > 1 else rows
            for member, scores in zip(self.members, held_out_scores, strict=True):
                member.fit(rest)
                scores.append(member.score(rows[fold]))
        references = [np.concatenate(scores) for scores in held_out_scores]
        self._tails = [TailCalibrator(scores, max(4, len(scores) // 50)) for scores in references]
        for member in self.members:
            member.fit(rows)
        self._median_row = np.median(rows[order[:CALIBRATION_ROWS]], axis=0)

    def calibrate(self, rows: ArrayLike) -> Self:
        """Prepare to score the very rows of the fit, anomalies and all.

        Those anomalies would stretch the tails until nothing seemed rare. So each tail is now
        fitted to the highest tenth of these rows, with the ones that stand apart pulled in.
        """
        checked = as_finite_matrix(rows, self.width)
        self._tails = [_fit_robust_tail(member.score(checked)) for member in self.members]
        return self

    def votes(self, rows: ArrayLike) -> Floats:
        """Each member's vote on each row, with a column a member."""
        return self._votes(as_finite_matrix(rows, self.width))

    def learn_weights(self, rows: ArrayLike, anomalous: ArrayLike) -> Self:
        """Set `weights` from labelled rows, after a fit."""
        self.weights = learn_weights(self.votes(rows), anomalous)
        return self

    def _votes(self, rows: Floats) -> Floats:
        pairs = zip(self.members, self._tails, strict=True)
        return np.column_stack([tail(member.score(rows)) for member, tail in pairs])

    def _score(self, rows: Floats) -> Floats:
        return combine_votes(self._votes(rows), self.options.combine, self.weights, self.options.k)

    def _blame(self, row: Floats) -> Floats:
        vote_weights = (self._votes(row[None])[0] + 1e-9) * (self.weights or 1.0)
        blame: Floats = vote_weights @ [
            member.explain(row, self._median_row) for member in self.members
        ]
        return blame
