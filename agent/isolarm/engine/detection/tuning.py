"""The tuned constants of detection. The fitted weights are in `weights`.

A deviation ratio is a view's distance from its baseline, divided by the routine deviation.
"""

MIN_ROUTINE_RANK = 4
"""The routine deviation is that of at least this many blocks, so fewer incidents cannot set it."""
ROUTINE_MARGIN = 0.5
"""The mean absolute deviations that are added to the routine deviation."""
YOUNG_SERIES_MARGIN = 4.0
"""After n windows, a view over s windows has a margin of this * (s + 3) / n."""
FLAT_FRACTION = 1e-3
"""A metric that has never varied must change by this fraction of its level."""
POISSON_DEVIATIONS = 2.5
"""The standard deviations of Poisson noise by which any count may rise."""
MIN_CHANGE_FRACTION = 0.25
"""The routine deviation is at least this fraction of the metric's `min_change`."""
EXCURSION_RATIO = 1.3
"""A series is in an excursion, and keeps its incident open, above this deviation ratio."""
GROSS_RATIO = 3.0
"""Means clip each window at this ratio, and a metric above it can open a second incident."""
NEW_LEVEL_SECONDS = 14 * 3600.0
"""An excursion becomes the new level after this long, or twice as long at zero."""
PREVIOUS_LEVEL_DAYS = 8
"""For this long after a new level was adopted, a return to the previous one is normal."""
RMS_DAYS = 3.0
"""The time constant of the root mean square deviation, which scales the `shock` features."""
RECENT_PEAK_WINDOWS = 200.0
"""The time constant of the recent peak deviation, which scales the `burst` features."""
RECORD_DAYS = 20.0
"""The time constant of the record deviation, which scales the `record` features."""
MAX_SCALE_GROWTH = 10.0
"""One deviation counts as at most this multiple of the record, so a wild value blinds nothing."""
MIN_CORRELATION = 0.9
"""Two metrics of a stream are expected to move together from this correlation."""
PLUGIN_INFLUENCE = 0.3
"""The most that the detector plugins' combined vote adds to, or takes from, a score."""
BUDGET_MARGIN = 0.5
"""Added to the threshold, so that noise uses about a third of the false-alert budget."""
FEEDBACK_STEP = 0.1
"""One verdict moves the offset or the log weight of a vote by up to this much."""
FEEDBACK_SIMILARITY = 0.7
"""The minimum cosine similarity between the causes of two incidents of one kind."""
FEEDBACK_SIZE_RATIO = 1.25
"""A false verdict does not mute an incident that is more than this many times as large."""
