"""Turns a window's pooled deviations into features, and those into the built-in votes.

Each vote is a weighted sum of log features. benchmarks/fit_weights.py fits the weights.
"""

import math

import numpy as np

from isolarm.engine.detection import tuning
from isolarm.engine.detection.kernel import detection_kernel, layout
from isolarm.engine.detection.kernel.features import (
    EXCESS,
    HEAVY_EXCESS,
    RECENT,
    RECORD,
    RMS,
    ROUTINE,
)
from isolarm.engine.detection.kernel.layout import FEATURE_CAPACITY, VIEW_COUNT, Row

NOMINAL_THRESHOLD = math.log10(7 * 24) + tuning.BUDGET_MARGIN
"""The threshold of a single stream on the default budget, for which the weights are fitted."""
TAIL_INDEX = 3.0
"""Above that threshold, a vote grows as the rarity under a power law with this index."""

_LEVELS = layout.VALUE, layout.MEAN_4
_JUMPS = layout.JUMP, layout.DIFFERENCE
_ALL = tuple(range(layout.CONSTANCY))

_POOLED_FEATURES = {
    "routine_all": (ROUTINE, _ALL),
    "routine_jump": (ROUTINE, _JUMPS),
    "routine_step": (ROUTINE, (layout.JUMP_2, layout.STEP)),
    "rms_jump": (RMS, _JUMPS),
    "rms_step": (RMS, (layout.JUMP_2, layout.STEP)),
    "rms_level": (RMS, _LEVELS),
    "rms_roughness": (RMS, (layout.ROUGHNESS_16, layout.ROUGHNESS_64)),
    "recent_all": (RECENT, _ALL),
    "recent_jump": (RECENT, _JUMPS),
    "record_all": (RECORD, _ALL),
    "record_level": (RECORD, _LEVELS),
    "record_jump": (RECORD, _JUMPS),
}
"""Each is the root mean square, over metrics and these views, of the deviations in one scale."""
_EXCESS_FEATURES = {
    "excess_1": layout.RESIDUAL,
    "excess_2": layout.RESIDUAL_2,
    "excess_jump": layout.JUMP_2,
    "excess_step": layout.STEP,
    "excess_16": layout.RESIDUAL_16,
    "excess_64": layout.MEAN_64,
    "excess_constancy": layout.CONSTANCY,
    "excess_correlation": layout.CORRELATION,
}
"""Each is how far one view of any metric is beyond its routine, relative to its tail weight."""
CONTEXT_FEATURES = (
    "metric_count",
    "long_step",
    "short_step",
    "few_windows",
    "few_days",
    "warm_up",
    "heaviness",
    "bias",
)
FEATURE_NAMES = (
    *_POOLED_FEATURES,
    *_EXCESS_FEATURES,
    "largest_record",
    "longest_excursion",
    *CONTEXT_FEATURES,
)

_SCALES = np.array([scale for scale, _ in _POOLED_FEATURES.values()])
_VIEW_WEIGHTS = np.array(
    [np.isin(range(VIEW_COUNT), views) / len(views) for _, views in _POOLED_FEATURES.values()],
    np.float32,
)
_EXCESS_VIEWS = np.array(list(_EXCESS_FEATURES.values()))
_LOG_OFFSET = 0.05
"""Keeps the logarithm of a zero deviation finite."""
MATURE_WINDOWS, MATURE_SECONDS = 1536, 2 * layout.DAY
"""The `few_windows` and `few_days` features are 0 once a stream has learned this much."""


@detection_kernel
def compute_votes(stream: Row, parameters: Row, metric_count: int, heaviness: float) -> float:
    """Set `stream.votes` from `parameters.pooled`, and return the highest."""
    features, pooled = parameters.features, parameters.pooled
    for index in range(len(_SCALES)):
        total = np.float32(0)
        for view in range(VIEW_COUNT):
            total += _VIEW_WEIGHTS[index, view] * pooled[_SCALES[index], view]
        features[index] = math.log(math.sqrt(total / metric_count) + _LOG_OFFSET)
    index = len(_SCALES)
    for view in _EXCESS_VIEWS:
        excess = min(pooled[EXCESS, view], 1e6)
        features[index] = math.log(1 + excess) if excess > 0 else 0.0
        index += 1
    features[index] = math.log(math.sqrt(parameters.largest_record / VIEW_COUNT) + _LOG_OFFSET)
    index += 1
    features[index] = math.log(1 + parameters.longest_excursion / 16)
    # The context features are clipped to the range of the data that the weights were fitted on.
    features[index + 1] = math.log(min(metric_count, 100))
    features[index + 2] = math.log(min(max(parameters.step, 60.0), 300.0) / 60)
    features[index + 3] = math.log(60 / min(max(parameters.step, 1.0), 60.0))
    window_count = max(stream.learned_count, 96)
    features[index + 4] = math.log(max(MATURE_WINDOWS / window_count, 1.0))
    age = stream.learned_count * parameters.step
    features[index + 5] = 1 - min(age / MATURE_SECONDS, 1.0) ** 2
    features[index + 6] = math.log(96 / min(max(stream.learned_count, 8), 96))
    features[index + 7] = heaviness - math.log(5.0)
    features[index + 8] = 1.0
    excess = 0.0
    for view in range(VIEW_COUNT):
        excess = max(excess, pooled[EXCESS, view], pooled[HEAVY_EXCESS, view])
    tail_vote = TAIL_INDEX * math.log10((1 + excess) / 4) - math.log10(metric_count)
    highest = -math.inf
    for vote_index in range(parameters.vote_count):
        vote = 0.0
        for index in range(FEATURE_CAPACITY):
            vote += parameters.weights[vote_index, index] * features[index]
        if vote > NOMINAL_THRESHOLD:
            # The labels say nothing about how rare a gross anomaly is, and the features saturate.
            margin = min(vote - NOMINAL_THRESHOLD, 1.0)
            vote = NOMINAL_THRESHOLD + margin * min(max(tail_vote, 1.0), 16.0)
        stream.votes[vote_index] = vote
        highest = max(highest, vote)
    return highest
