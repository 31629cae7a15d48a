"""One-Class SVM (Schölkopf et al., 2001)."""

import numpy as np
from pydantic import Field

from isolarm.api import Floats
from isolarm_plugins.detectors._sklearn import SklearnDetector, compute_dot_products


class OneClassSvm(SklearnDetector):
    """How far a row lies outside a smooth boundary around the data. Inside it is negative."""

    class Options(SklearnDetector.Options):
        nu: float = Field(0.5, gt=0, lt=1)
        """The fraction of the training rows that lies outside the boundary."""
        gamma: float | None = Field(None, gt=0, allow_inf_nan=False)
        """The RBF kernel's coefficient; by default, one over the total variance."""

    options: Options

    def _train(self, scaled: Floats) -> None:
        from sklearn.svm import OneClassSVM

        self._gamma = self.options.gamma or 1 / (scaled.var(axis=0).sum() or 1.0)
        svm = OneClassSVM(nu=self.options.nu, gamma=self._gamma).fit(scaled)
        self._supports: Floats = np.ascontiguousarray(svm.support_vectors_)
        squared_norms = np.square(self._supports).sum(axis=1)
        self._biases = np.log(svm.dual_coef_[0] / svm.offset_[0]) - self._gamma * squared_norms

    def _score_scaled(self, scaled: Floats) -> Floats:
        # The log of the kernel sum ranks rows like the decision function, but does not saturate
        # far from the data.
        terms = 2 * self._gamma * compute_dot_products(scaled, self._supports) + self._biases
        largest = terms.max(axis=1)
        log_sum = largest + np.log(np.exp(terms - largest[:, None]).sum(axis=1))
        scores: Floats = self._gamma * np.square(scaled).sum(axis=1) - log_sum
        return scores
