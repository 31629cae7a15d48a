"""A source's `measure` section."""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, TypeVar

from pydantic import Field, field_validator

from isolarm.api import Options
from isolarm.util import masking
from isolarm.util.patterns import BoundedPattern, pop_timeouts

_Value = TypeVar("_Value")
_MAX_CONTEXT_LENGTH = 16 * 1024

_BUILT_IN_METRIC = re.compile(
    r"lines|error_share|repeated_lines|repeated_failures|new_failures"
    r"|(lines|status|template)\..*|.*\.p(50|99)"
)


class MeasureSettings(Options):
    """What is measured in a source's log records, and what is hidden in them and in labels."""

    counts: dict[str, re.Pattern[str]] = Field({}, max_length=32)
    """Extra metrics, by name: each counts the records in which a regular expression is found."""
    distinct: tuple[str, ...] = ()
    """Fields whose different values are counted in each window, as `FIELD.distinct`."""
    fields: tuple[str, ...] | None = None
    """Numeric fields to measure; by default the first `max_fields` that are not ids or ports."""
    masks: tuple[re.Pattern[str], ...] = ()
    """Regular expressions for more text to hide."""
    mask_secrets: bool = True
    """Hide passwords, tokens, keys, card numbers, email addresses and query strings."""
    max_fields: Annotated[int, Field(ge=0)] = 64
    """The most numeric fields that are chosen automatically."""
    max_templates: Annotated[int, Field(ge=10, le=100_000)] = 2000
    """The most templates that are remembered; a tenth more are allowed for failures."""
    max_streams: Annotated[int, Field(ge=1)] = 2000
    """The most streams that `by` may make; the records of any more share one, labelled `other`."""
    template_metrics: Annotated[int, Field(ge=0, le=1000)] = 32
    """The most regular templates in each stream that get a metric of their own."""

    @field_validator("counts")
    @classmethod
    def _check_names(cls, counts: dict[str, re.Pattern[str]]) -> dict[str, re.Pattern[str]]:
        for name in counts:
            if _BUILT_IN_METRIC.fullmatch(name):
                raise ValueError(f"{name} could be the name of a built-in metric; choose another")
        return counts

    @functools.cached_property
    def count_patterns(self) -> list[BoundedPattern]:
        return [
            BoundedPattern(value.pattern, f"counts.{key}") for key, value in self.counts.items()
        ]

    @functools.cached_property
    def mask_patterns(self) -> list[BoundedPattern]:
        return [BoundedPattern(mask.pattern, f"masks.{i}") for i, mask in enumerate(self.masks)]

    def pop_timeouts(self) -> Counter[str]:
        """Return and reset the numbers of texts on which each pattern has timed out."""
        return pop_timeouts(self.count_patterns + self.mask_patterns)

    def apply_masks(self, text: str) -> str:
        """Mask the matches of `masks` only."""
        for pattern in self.mask_patterns:
            text = pattern.sub(masking.MASK, text)
        return text

    def mask_text(self, text: str) -> str:
        """Return `text` as it may be stored or quoted: printable, and with secrets masked."""
        text = self.apply_masks(masking.to_printable(text))
        return masking.mask_secrets(text) if self.mask_secrets else text

    def mask_field(self, name: str, value: str) -> str:
        """Mask `value`, entirely if `name` denotes a secret."""
        is_secret = self.mask_secrets and masking.is_secret_name(name)
        return masking.MASK if is_secret else self.mask_text(value)

    def mask_fields_in_line(
        self, line: str, fields: Mapping[str, _Value]
    ) -> dict[str, _Value | str]:
        """Mask the values of `fields` that were extracted from a masked part of their `line`.

        Such a value, a query parameter or a cookie for example, is not recognisable by itself.
        `line` is unmasked, and `fields` has been through `mask_field`.
        """
        if not fields or (masked_line := self.mask_text(line[:_MAX_CONTEXT_LENGTH])) == line:
            return dict(fields)
        line = line[:_MAX_CONTEXT_LENGTH]
        return {
            name: masking.MASK if str(value) in line and str(value) not in masked_line else value
            for name, value in fields.items()
        }
