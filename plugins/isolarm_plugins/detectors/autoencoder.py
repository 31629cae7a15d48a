"""A small autoencoder."""

import math
import warnings

import numpy as np
from pydantic import Field, PositiveInt

from isolarm.api import Floats
from isolarm_plugins.detectors._sklearn import SklearnDetector, compute_dot_products


class Autoencoder(SklearnDetector):
    """A bottleneck network's reconstruction error for a row, in standard deviations."""

    class Options(SklearnDetector.Options):
        layers: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
        """The hidden layers' sizes; by default 32, the square root of the columns, and 32."""
        epochs: int = Field(40, ge=1)
        """The maximum number of passes over the training rows."""

    options: Options

    def _train(self, scaled: Floats) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPRegressor

        width = scaled.shape[1]
        # tanh is bounded, so the network cannot reconstruct rows far outside the training range.
        network = MLPRegressor(
            hidden_layer_sizes=self.options.layers or (32, math.isqrt(width), 32),
            activation="tanh",
            learning_rate_init=0.003,
            max_iter=self.options.epochs,
            random_state=self.options.seed % 2**32,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            network.fit(scaled, scaled if width > 1 else scaled[:, 0])
        weights = [np.ascontiguousarray(matrix.T) for matrix in network.coefs_]
        self._layers = list(zip(weights, network.intercepts_, strict=True))

    def _compute_squared_errors(self, scaled: Floats) -> Floats:
        activations = scaled
        for weights, biases in self._layers[:-1]:
            activations = np.tanh(compute_dot_products(activations, weights) + biases)
        weights, biases = self._layers[-1]
        errors: Floats = np.square(compute_dot_products(activations, weights) + biases - scaled)
        return errors

    def _score_scaled(self, scaled: Floats) -> Floats:
        scores: Floats = np.sqrt(self._compute_squared_errors(scaled).mean(axis=1))
        return scores

    def _blame(self, row: Floats) -> Floats:
        return self._compute_squared_errors(self.scale(row[None])).reshape(-1)
