"""The trend kernel against a plain reference that keeps every block in dictionaries."""

import math
import statistics
from collections import defaultdict

import numpy as np
import pytest

from isolarm.engine.forecast import trend
from support.engine import START

BOUND = 100.0


class ReferenceTrack:
    def __init__(self):
        self.blocks, self.history_start, self.phase = defaultdict(dict), None, trend.CLOSED

    def add_block(self, start, value):
        """Add the maximum of 5 minutes, and return the seconds left."""
        now, headroom = start + 300, BOUND - value
        self.history_start = self.history_start or start
        for length in trend.BLOCK_SECONDS if start >= self.history_start else ():
            blocks, index = self.blocks[length], start // length
            blocks[index] = max(blocks.get(index, -math.inf), float(np.float32(value)))
        left, length = self.find_trend(now, headroom)
        if not self.phase:
            self.has_reached = headroom <= 0
            if length and headroom > 0:
                self.phase, self.timeout, self.margin = trend.OPEN, max(length, 1800), headroom / 10
        if self.phase:
            self.has_reached |= headroom <= self.margin
            if left <= 3600:
                self.phase = trend.URGENT
            if length or headroom <= self.margin:
                self.active_at = now
            if now - self.active_at >= self.timeout:
                self.phase = trend.CLOSED
        if not self.phase and self.has_reached:
            self.blocks, self.history_start = defaultdict(dict), now + 3600
        return left

    def find_trend(self, now, headroom):
        hours = (now - self.history_start) / 3600
        ratio = 2 if self.phase or hours >= 25 else 7 if hours >= 13 else 16
        ends_of_close_blocks = [
            (index + 1) * length
            for length, blocks in self.blocks.items()
            for index in range((now - 1) // length - 31, (now - 1) // length + 1)
            if BOUND - blocks.get(index, -math.inf) < ratio * max(headroom, 0)
            or blocks.get(index, 0) > BOUND
        ]
        first_close_end = min([now, *ends_of_close_blocks])
        for length in trend.BLOCK_SECONDS:
            blocks, end = self.blocks[length], now // length
            for count in range(12 if length == 300 else 8, 29):
                first, middle = end - count, end - count // 2
                if first not in blocks or (first + 1) * length >= first_close_end:
                    continue
                slope, last_value, r_squared = fit_line(blocks, first, end)
                if not (slope > 0 and r_squared >= 0.9):
                    continue
                halves = fit_line(blocks, first, middle)[0], fit_line(blocks, middle, end)[0]
                left = end * length + (BOUND - last_value) / slope * length - now
                horizon = 2 * 86400 if self.phase else 86400
                if all(half >= 0.6 * slope for half in halves) and left <= horizon:
                    return max(left, 0), length
        return math.inf, None


def fit_line(blocks, first, end):
    points = [(index - end + 1, blocks[index]) for index in range(first, end) if index in blocks]
    if len(points) < 0.75 * (end - first) or len({y for _, y in points}) == 1:
        return math.nan, math.nan, math.nan
    x, y = zip(*points, strict=True)
    return *statistics.linear_regression(x, y), statistics.correlation(x, y) ** 2


@pytest.mark.parametrize("seed", range(4))
def test_kernel_matches_reference(seed):
    rng, step = np.random.default_rng(seed), [60, 60, 300, 420][seed]
    hours = np.arange(0, 90, step / 3600)
    knot_hours = np.cumsum([0, 27, *rng.uniform(1, 9, 20)])
    knot_values = [40, 45, *np.resize([85, 30, 105, 105, 20], 20) + rng.normal(0, 4, 20)]
    values = np.interp(hours, knot_hours, knot_values) + rng.normal(0, 0.5, len(hours))
    values[rng.random(len(hours)) < 0.05] = np.nan
    is_present = rng.random(len(hours)) > 0.05
    starts, values = (START + step * np.arange(len(hours)))[is_present], values[is_present]

    maxima = defaultdict(list)
    for start, value in zip(starts.tolist(), values.tolist(), strict=True):
        if not math.isnan(value):
            maxima[start // 300 * 300].append(value)
    reference, expected = ReferenceTrack(), []
    for start, block_values in maxima.items():
        phase, left = reference.phase, reference.add_block(start, max(block_values))
        if reference.phase != phase:
            expected.append((reference.phase, max(block_values), pytest.approx(left, abs=0.01)))

    track = np.zeros(1, np.int64), np.array([BOUND]), np.ones(1), np.array([[0, len(starts), 0, 1]])
    state = np.full((1, 2), np.nan), np.array([trend.STATUS_FILL]), np.zeros((1, 5, 32), np.float32)
    events, _ = trend.update_tracks(*track, starts.astype(float), values, float(step), *state)
    assert [(event[1], event[3], event[4]) for event in events] == expected
    assert len(expected) >= 3
