"""Masks the secrets in the names and labels of metrics, before any other stage receives them."""

import functools
from dataclasses import replace

from isolarm.api import Labels, Samples, Series
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.state import SavedDict, State
from isolarm.util import masking
from isolarm.util.aliases import AliasTable, StoredAlias

_CACHE_SIZE = 1 << 16


class LabelMasker:
    def __init__(self, settings: MeasureSettings, max_series: int, state: State) -> None:
        self._settings, self._max_cached = settings, 2 * max_series
        self._aliases = AliasTable(SavedDict(state, str, StoredAlias))
        self._checked: set[Series] = set()
        self._masked: dict[Series, Series] = {}
        """The masked form of each series in `_checked` that has a secret."""
        self._get_name = functools.lru_cache(_CACHE_SIZE)(self._mask_name)
        self._get_label = functools.lru_cache(_CACHE_SIZE)(self._mask_label)

    def mask_samples(self, samples: Samples) -> Samples:
        """Return `samples` with masked series. Distinct series remain distinct."""
        if not self._checked.issuperset(samples.catalog):
            self._check_series(samples)
        if self._masked and not self._masked.keys().isdisjoint(samples.catalog):
            catalog = list(map(self._masked.get, samples.catalog, samples.catalog))
            samples = replace(samples, catalog=catalog)
        if samples.implied:
            samples = replace(samples, implied=self.mask_labels(samples.implied))
        return samples

    def _check_series(self, samples: Samples) -> None:
        if len(self._checked) > self._max_cached:
            # Live series are then looked up again, which protects their aliases from eviction.
            self._checked, self._masked = set(), {}
            self._get_name.cache_clear()
            self._get_label.cache_clear()
        for series in samples.catalog:
            if series not in self._checked:
                name, labels = self._get_name(series.name), self.mask_labels(series.labels)
                if name != series.name or labels != series.labels:
                    self._masked[series] = series._replace(name=name, labels=labels)
                self._checked.add(series)

    def mask_labels(self, labels: Labels) -> Labels:
        masked = tuple(self._get_label(*label) for label in labels)
        return labels if masked == labels else tuple(sorted(masked))

    def mask_name(self, name: str) -> str:
        return self._get_name(name)

    def _mask_name(self, name: str) -> str:
        if self._aliases.is_alias(name):  # A restored parser has the names that it saved.
            return name
        masked = self._settings.apply_masks(name)
        if self._settings.mask_secrets:
            masked = masking.mask_metric_name(masked)
        return self._aliases.get_alias(name, masked)

    def _mask_label(self, name: str, value: str) -> tuple[str, str]:
        masked = self._settings.apply_masks(value)
        if self._settings.mask_secrets:
            masked = masking.mask_label_value(name, masked)
        return self._get_name(name), self._aliases.get_alias(value, masked)
