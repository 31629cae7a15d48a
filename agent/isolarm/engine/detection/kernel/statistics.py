"""Order statistics of a few values."""

from isolarm.api import Floats
from isolarm.engine.detection.kernel import detection_kernel


@detection_kernel
def sort_prefix(values: Floats, count: int) -> None:
    """Sort the first `count` values in place."""
    for index in range(1, count):
        value, position = values[index], index
        while position and values[position - 1] > value:
            values[position] = values[position - 1]
            position -= 1
        values[position] = value


@detection_kernel
def compute_median(values: Floats, count: int) -> float:
    """Sort the first `count` values in place, and return their median."""
    sort_prefix(values, count)
    return float(values[(count - 1) // 2] + values[count // 2]) / 2


@detection_kernel
def select_middle(first: float, second: float, third: float) -> float:
    return max(min(first, second), min(max(first, second), third))
