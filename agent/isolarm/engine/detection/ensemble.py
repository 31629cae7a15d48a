"""The detector plugins' votes on a window that the built-in votes have put near its threshold.

Plugins are fitted on demand, on the stream's sample of normal windows. A stream therefore holds no
fitted model, and an ordinary window costs no call into Python.
"""

import math
from typing import NamedTuple

import numpy as np

from isolarm.api import Detector, Floats
from isolarm.api.detectors import Forest
from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import layout
from isolarm.engine.detection.kernel.layout import PEAK_ROWS, SAMPLE_ROWS, Row, Rows
from isolarm.engine.detection.kernel.votes import NOMINAL_THRESHOLD
from isolarm.engine.detection.settings import DEFAULT_DETECTORS, DetectorSpec, DetectSettings, Voter
from isolarm.engine.detection.thresholds import SCORE_PERIOD
from isolarm.engine.ensemble import TailCalibrator, combine_votes
from isolarm.registry import get_default_registry

MAX_VOTE = 20.0
NEUTRAL_VOTE = NOMINAL_THRESHOLD + 1
"""Plugins see only windows that are already rare, so a vote must exceed this to add evidence."""
MIN_ROWS = 4
"""Plugins need this many sample rows to be fitted, and more peak rows than this to vote."""


class PluginResult(NamedTuple):
    votes: dict[str, float]
    adjustment: float
    """What the combined vote adds to the window's score."""
    forest: Forest | None
    """The first plugin that has path lengths, fitted on `sample`."""
    forest_rarity: float | None
    """The number of windows in which the forest scores one as high."""
    sample: Floats
    row: Floats
    """The window, with a column for each view of each metric in `columns`."""
    columns: list[int]


def to_features(ratios: Floats) -> Floats:
    """Shrink routine deviations, which would drown an anomalous one, and compress gross ones."""
    sizes = np.abs(ratios)
    features: Floats = np.sign(ratios) * np.where(
        sizes < 1, sizes**2, 1 + np.log(sizes.clip(1)) * 2
    )
    return features


def to_ratio(feature: float) -> float:
    """Invert `to_features` for one value."""
    size = abs(feature)
    return math.copysign(math.sqrt(size) if size < 1 else math.exp((size - 1) / 2), feature)


class PluginEnsemble:
    def __init__(self, settings: DetectSettings, step: float) -> None:
        self._settings, self._step = settings, step
        self._specs: list[DetectorSpec] = settings.detectors or [
            get_default_registry().create_spec("detector", section, Voter)
            for section in DEFAULT_DETECTORS
        ]
        kinds = [spec.name for spec in self._specs]
        self.names = [
            f"{kind}-{kinds[:index].count(kind) + 1}" if kind in kinds[:index] else kind
            for index, kind in enumerate(kinds)
        ]
        self.weight_factors = dict.fromkeys(self.names, 1.0)
        """Feedback multiplies each plugin's configured weight by this."""

    def evaluate(
        self, stream: Row, all_series: Rows, series_indices: list[int]
    ) -> PluginResult | None:
        """Fit and run each plugin on the stream's latest window. Return None if it is too young."""
        sample_count = min(int(stream["sample_count"]), SAMPLE_ROWS)
        is_used = all_series["value_count"][series_indices] > 0
        if sample_count < MIN_ROWS or not is_used.any():
            return None
        indices = np.array(series_indices)[is_used]
        quantized = all_series["reference_rows"][indices].transpose(1, 0, 2)
        reference = _DEQUANTIZED[quantized.reshape(len(quantized), -1).view(np.uint8)]
        row = to_features(all_series["ratios"][indices].astype(np.float64).reshape(1, -1))
        # The peak of the block that is still open is left out, since it may be this very event.
        peak_count = int(stream["peak_count"])
        peak_rows = np.arange(max(peak_count - PEAK_ROWS + 1, 0), peak_count) % PEAK_ROWS
        sample, scored = (
            reference[:sample_count],
            np.vstack([row, reference[SAMPLE_ROWS + peak_rows]]),
        )
        block_length = int(stream["peak_length"])

        votes, weights, forest, forest_rarity = {}, [], None, None
        for name, spec in zip(self.names, self._specs, strict=True):
            detector: Detector = spec.create(seed=spec.options.seed + int(stream["seed"]))
            scores = detector.fit(sample).score(scored)
            # A detector that has failed gives no finite score, and has no vote.
            is_calibrated = len(peak_rows) > MIN_ROWS and np.isfinite(scores).all()
            if is_calibrated:
                block_vote = float(TailCalibrator(scores[1:], len(peak_rows) // 3)(scores[:1])[0])
                vote = block_vote + math.log10(block_length * self._step / SCORE_PERIOD)
                votes[name] = min(max(vote, 0.0), MAX_VOTE)
                weights.append(spec.options.weight * self.weight_factors[name])
            if forest is None and isinstance(detector, Forest):
                forest = detector
                if is_calibrated:
                    forest_rarity = block_length * 10 ** min(block_vote, MAX_VOTE)
        adjustment = self._compute_adjustment(list(votes.values()), weights)
        columns = np.flatnonzero(is_used).tolist()
        return PluginResult(votes, adjustment, forest, forest_rarity, sample, row, columns)

    def _compute_adjustment(self, votes: list[float], weights: list[float]) -> float:
        settings = self._settings
        # A contamination threshold is a quantile of the scores of all windows, without plugins.
        if not votes or settings.contamination:
            return 0.0
        combined = combine_votes(np.array([votes]), settings.combine, weights, settings.votes)[0]
        return tuning.PLUGIN_INFLUENCE * math.tanh((combined - NEUTRAL_VOTE) / 2)


_LEVELS = np.arange(256, dtype=np.uint8).view(np.int8) / layout.QUANTIZATION
_DEQUANTIZED = to_features(np.sign(_LEVELS) * np.expm1(np.abs(_LEVELS)))
"""The feature for each byte of a reference row."""
