"""Classification metrics of anomaly scores against labels."""

import numpy as np
from msgspec import Struct

from isolarm.api import Floats


class EvaluationMetrics(Struct):
    detector: str
    auroc: float
    auprc: float
    """Average precision."""
    precision_at_k: float
    """Precision in the top k rows, where k is the number of anomalies."""
    best_f1: float
    recall_at_fpr: float


class ThresholdCurve:
    """Confusion counts at each distinct threshold, in descending order. NaN labels are ignored."""

    def __init__(self, scores: Floats, labels: Floats) -> None:
        is_labeled = ~np.isnan(labels)
        negated_scores, codes = np.unique(-scores[is_labeled], return_inverse=True)
        self.thresholds = np.concatenate([[np.inf], -negated_scores])
        self.true_positives = np.bincount(codes + 1, labels[is_labeled]).cumsum()
        self.flagged_counts = np.bincount(codes + 1).cumsum()
        self.false_positives = self.flagged_counts - self.true_positives

    def compute_metrics(self, detector: str, max_fpr: float) -> EvaluationMetrics:
        true_positives, flagged = self.true_positives, self.flagged_counts
        anomaly_count = true_positives[-1]
        recall = true_positives / anomaly_count
        fpr = self.false_positives / self.false_positives[-1]
        return EvaluationMetrics(
            detector,
            auroc=float(np.trapezoid(recall, fpr)),
            auprc=float(np.diff(recall) @ (true_positives[1:] / flagged[1:])),
            precision_at_k=float(np.interp(anomaly_count, flagged, true_positives) / anomaly_count),
            best_f1=float((2 * true_positives / (flagged + anomaly_count)).max()),
            recall_at_fpr=float(recall[fpr <= max_fpr].max()),
        )

    def find_min_cost_threshold(self, miss_cost: float) -> float:
        """Return the threshold that minimizes `miss_cost` * false negatives + false positives."""
        false_negatives = self.true_positives[-1] - self.true_positives
        return float(self.thresholds[(miss_cost * false_negatives + self.false_positives).argmin()])
