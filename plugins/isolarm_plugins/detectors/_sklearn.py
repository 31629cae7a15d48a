"""The base class of the detectors that scikit-learn trains."""

from abc import abstractmethod
from importlib.util import find_spec
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from isolarm.api import Floats
from isolarm.api.detectors import ScaledDetector
from isolarm_plugins.detectors._batches import sample_rows, score_in_chunks

ROWS_PER_THREAD = 2048


class SklearnDetector(ScaledDetector):
    """Passes standardised rows to `_train` and `_score_scaled`."""

    class Options(ScaledDetector.Options):
        max_rows: int = Field(4096, ge=2)
        """Train on at most this many rows, drawn at random."""

        @model_validator(mode="after")
        def _require_sklearn(self) -> Self:
            if not find_spec("sklearn"):
                raise ValueError("needs scikit-learn: pip install 'isolarm[sklearn]'")
            return self

    options: Options

    def _fit(self, rows: Floats) -> None:
        super()._fit(rows)
        self._train(self.scale(sample_rows(rows, self.options.max_rows, self.options.seed)))

    def _score(self, rows: Floats) -> Floats:
        return score_in_chunks(self._score_chunk, rows, ROWS_PER_THREAD)

    def _score_chunk(self, rows: Floats) -> Floats:
        return self._score_scaled(self.scale(rows))

    @abstractmethod
    def _train(self, scaled: Floats) -> None: ...

    @abstractmethod
    def _score_scaled(self, scaled: Floats) -> Floats: ...


def compute_dot_products(rows: Floats, others: Floats) -> Floats:
    """Return `rows @ others.T`. Unlike BLAS, einsum rounds identically for any batch size."""
    return np.asarray(np.einsum("ij,kj->ik", rows, others))
