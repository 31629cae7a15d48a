"""The adapter for other libraries' models."""

import functools
import inspect
import pkgutil
import warnings
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from isolarm.api import Floats
from isolarm.util.scaling import MAX_VALUE
from isolarm_plugins.detectors._sklearn import SklearnDetector

PROBE_ROWS = 8


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Estimator(SklearnDetector):
    """Any scikit-learn or PyOD model that can score new rows."""

    class Options(SklearnDetector.Options):
        model: str = "sklearn.mixture.GaussianMixture"
        """The dotted name of its class, such as `pyod.models.hbos.HBOS`."""
        params: dict[str, Any] = {}
        """Its constructor's arguments."""
        trust_batches: bool = False
        """Score in batches even if the model lets rows affect each other, as ECOD does."""

        @model_validator(mode="after")
        def _check_model(self) -> Self:
            self.build()
            return self

        def build(self) -> Any:
            try:
                cls = pkgutil.resolve_name(self.model)
            except (ImportError, AttributeError, ValueError) as error:
                raise ValueError(f"cannot load the model {self.model}: {error}") from None
            can_score = hasattr(cls, "score_samples") or hasattr(cls, "decision_function")
            if not (inspect.isclass(cls) and hasattr(cls, "fit") and can_score):
                raise ValueError(
                    f"{self.model} is not a class with fit, and score_samples or decision_function"
                )
            accepted = inspect.signature(cls).parameters
            preferred = {"random_state": self.seed % 2**32, "novelty": True}
            defaults = {name: value for name, value in preferred.items() if name in accepted}
            try:
                return cls(**defaults | self.params)
            except TypeError as error:
                raise ValueError(f"invalid params for {self.model}: {error}") from None

    options: Options

    def _train(self, scaled: Floats) -> None:
        self._model = self.options.build()
        # scikit-learn resets the warnings registry, so each refit would repeat every warning.
        with warnings.catch_warnings(record=True) as caught:
            self._model.fit(scaled)
        for warning in caught:
            _warn_once(f"{self.options.model}: {warning.message}")
        # Anomalies have high scores in PyOD, and low scores in scikit-learn.
        is_pyod = any(base.__module__.startswith("pyod.") for base in type(self._model).__mro__)
        self._sign = 1.0 if is_pyod else -1.0
        use_samples = not is_pyod and hasattr(self._model, "score_samples")
        self._method = self._model.score_samples if use_samples else self._model.decision_function
        probe = scaled[:PROBE_ROWS] + 0.5
        self._batched = self.options.trust_batches or np.allclose(
            self._score_batch(probe), self._score_individually(probe), rtol=1e-6
        )

    def _score(self, rows: Floats) -> Floats:
        # No threads: third-party models are not guaranteed to be thread-safe.
        return self._score_scaled(self.scale(rows))

    def _score_scaled(self, scaled: Floats) -> Floats:
        return self._score_batch(scaled) if self._batched else self._score_individually(scaled)

    def _score_batch(self, scaled: Floats) -> Floats:
        scores = self._sign * np.asarray(self._method(scaled), np.float64)
        if scores.shape != (len(scaled),) or np.isnan(scores).any():
            raise ValueError(f"{self.options.model} did not return one number per row")
        return scores.clip(-MAX_VALUE, MAX_VALUE)

    def _score_individually(self, scaled: Floats) -> Floats:
        return np.concatenate([self._score_batch(row[None]) for row in scaled])
