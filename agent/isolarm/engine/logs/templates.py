"""Online template mining.

Templates are immutable. When several differ in only one word, a more general template is added.
It replaces those with few lines; the others keep matching their lines, so that no metric changes
its name or meaning.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from isolarm.api import Floats, Ints, Records
from isolarm.engine.logs import exceptions, lexicon, tokenizer
from isolarm.engine.logs.excerpts import make_excerpt
from isolarm.engine.logs.record_groups import Bools
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.state import Record, State, Table
from isolarm.toolkit.spans import as_array
from isolarm.util.masking import to_printable

WILDCARD = "<*>"
ESTABLISHED_COUNT = 10
"""The line count from which a template is never replaced by a more general one."""

_HOUR, _DAY, _WEEK = 3600.0, 86400.0, 604800.0
# The number of variants that turns a token into a wildcard.
_MIN_NAME_VARIANTS, _MIN_WORD_VARIANTS, _MIN_FIRST_WORD_VARIANTS = 2, 4, 6
_REPEATED_WILDCARD = re.compile(r"<\*>(?:[ :,]{0,2}<\*>)+")


class Template(msgspec.Struct, frozen=True, array_like=True, dict=True):
    serial: int
    """A sequence number, in order of discovery."""
    terms: tuple[int, ...]
    """Each token's hash, or 0 for a wildcard that matches any word."""
    parts: tuple[str, ...]
    """Alternating separators and tokens, masked."""
    example: str
    failure: bool

    @functools.cached_property
    def key(self) -> int:
        return tokenizer.wrap_int64(sum(self.terms) + len(self.terms))

    @property
    def layout(self) -> int:
        """The wildcard positions, as a bit mask."""
        return sum(1 << position for position, term in enumerate(self.terms) if not term)

    @property
    def id(self) -> str:
        return f"{self.key % 2**48:012x}"

    @functools.cached_property
    def text(self) -> str:
        return _REPEATED_WILDCARD.sub(WILDCARD, "".join(self.parts)).strip()

    @functools.cached_property
    def metric(self) -> str:
        prefix = "_".join(re.findall(r"\w+", self.text.lower())[:6])[:48]
        return f"template.{prefix or 'no_words'}.{self.id[-6:]}"

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.parts[1::2]

    def get_sibling_keys(self) -> list[int]:
        """Return, for each position, a key shared by the templates that differ only there."""
        return [
            tokenizer.wrap_int64(self.key - term + index) for index, term in enumerate(self.terms)
        ]

    def is_superset(self, other: "Template") -> bool:
        """Return whether this template matches every line that `other` matches."""
        return len(self.terms) == len(other.terms) and all(
            term == other_term or not (term or lexicon.has_failure_word(other.tokens[position]))
            for position, (term, other_term) in enumerate(zip(self.terms, other.terms, strict=True))
        )


OVERFLOW_TEMPLATES = (
    Template(0, (1,), ("", "(lines with no room for a template)", ""), "", failure=False),
    Template(1, (2,), ("", "(failures with no room for a template)", ""), "", failure=True),
)


class MiningResult(NamedTuple):
    rows: Ints
    """Each record's index into `templates`."""
    templates: list[Template]
    """Valid until the next batch is mined."""
    serials: Ints
    by_serial: Mapping[int, Template]
    discoveries: list[Template]
    """The templates added for this batch that are not a variant of an earlier one."""
    has_exception: Bools
    """Whether each record has a stack trace, whose exception is then part of its template."""


class _MinerState(msgspec.Struct):
    last_serial: int
    next_eviction: float
    eviction_interval: float
    usage: Floats
    """A row for each template: serial, line count and latest timestamp."""


class TemplateMiner:
    def __init__(self, settings: MeasureSettings | None = None, state: State | None = None) -> None:
        self._settings = settings or MeasureSettings()
        state = state or State(keep=False)
        self._tokens = np.zeros((tokenizer.MAX_TOKENS, 4), np.int64)
        self._cache = np.zeros((tokenizer.CACHE_ROWS, 2), np.int64)
        self._version = 0
        self._templates = list(OVERFLOW_TEMPLATES)
        self._usage = np.zeros((64, 2))
        self._serials = np.arange(64)
        self._rows: dict[int, int] = {}
        self.by_serial = {template.serial: template for template in OVERFLOW_TEMPLATES}
        self._released_rows: list[int] = []
        """Rows that the current `MiningResult` may refer to; the next batch can reuse them."""
        self._free_rows: list[int] = []
        initial = _MinerState(len(OVERFLOW_TEMPLATES), -math.inf, _HOUR, np.empty((0, 3)))
        self._saved = Record(state, "usage", _MinerState, initial)
        self._state, usage = self._saved.value, self._saved.value.usage
        self._table = tokenizer.build_table({}, max(len(usage), 2 * self._settings.max_templates))
        self._siblings: dict[int, list[int]] = {}
        self._layouts = np.zeros((tokenizer.MAX_TOKENS + 1, tokenizer.MAX_LAYOUTS), np.int64)
        self._layout_counts = [Counter[int]() for _ in self._layouts]
        self._saved_templates = Table(state.get_child("templates"), int, Template)
        templates = self._saved_templates.load()
        for serial, line_count, last_seen in usage:
            row = self._insert_template(templates[int(serial)])
            self._usage[row] = line_count, last_seen

    def __iter__(self) -> Iterator[Template]:
        return iter(self.by_serial.values())

    def __len__(self) -> int:
        return len(self._rows)

    def mine_templates(self, records: Records) -> MiningResult:
        """Match each record to a template, adding templates as needed."""
        self._free_rows += self._released_rows
        self._released_rows.clear()
        traced, bounds = exceptions.locate_exceptions(records)
        records = exceptions.extend_messages(records, traced, bounds)
        has_exception = np.zeros(len(records), np.bool_)
        has_exception[traced] = True
        data, messages = as_array(records.data), np.ascontiguousarray(records.messages)
        times, levels = np.fmax(records.times, 0), np.ascontiguousarray(records.levels)
        inputs, rows = (data, messages, times, levels), np.empty(len(records), np.int64)
        discoveries, index, limit = [], 0, self._settings.max_templates
        while True:
            tables = tokenizer.VOCABULARY, self._table, self._layouts, self._usage
            buffers = self._tokens, self._cache, self._version, rows
            deadlines = self._get_full_until(limit), self._get_full_until(limit + limit // 10)
            index, count = tokenizer.match_templates(*inputs, *tables, *buffers, index, *deadlines)
            if index == len(records):
                break
            if len(self) >= limit and times[index] >= self._state.next_eviction:
                self._evict_templates(float(times[index]))
                continue
            rows[index], is_new = self._learn_template(self._build_template(records, index, count))
            self._usage[rows[index]] = self._usage[rows[index], 0] + 1, times[index]
            if is_new:
                discoveries.append(self._templates[rows[index]])
            index += 1
        self._saved.save_lazily(self._export_state)
        return MiningResult(
            rows, self._templates, self._serials, self.by_serial, discoveries, has_exception
        )

    def find_most_general(self, template: Template) -> Template:
        """Return the most general current template that matches the lines of `template`."""
        best, length = template, len(template.terms)
        for layout in filter(None, self._layouts[length].tolist()):
            terms = (term for index, term in enumerate(template.terms) if not layout >> index & 1)
            row = self._rows.get(tokenizer.wrap_int64(sum(terms) + length))
            if row is not None and self._templates[row].is_superset(template):
                best = self._templates[row]
        return best

    def _get_full_until(self, limit: int) -> float:
        """Return the time before which no template may be added under `limit`."""
        return self._state.next_eviction if len(self) >= limit else -math.inf

    def _learn_template(self, template: Template) -> tuple[int, bool]:
        """Add `template` or a generalization. Return the row, and whether it had no variant."""
        if template.key in self._rows:
            return self._rows[template.key], False
        is_new = not self._find_variants(template)
        while result := self._generalize_template(template):
            template, variants = result
            for variant in variants:
                if self._usage[self._rows[variant.key], 0] < ESTABLISHED_COUNT:
                    self._remove_template(variant)
        self._saved_templates.save(template.serial, template)
        return self._insert_template(template), is_new

    def _build_template(self, records: Records, index: int, count: int) -> Template:
        """Build the template of record `index`, with wildcards for its values and secrets."""
        data, (start, end) = records.data, records.messages[index].tolist()
        message = make_excerpt(data, records.messages[index], self._settings, tokenizer.MAX_BYTES)
        is_complete = count < tokenizer.MAX_TOKENS and end - start <= tokenizer.MAX_BYTES
        unmasked_words = set(re.findall(r"\w+", message))
        terms, parts, secret_positions = [], [], []
        for position, (term, first, last, is_value) in enumerate(self._tokens[:count].tolist()):
            word = to_printable(data[first:last].decode(errors="replace"))
            if not is_value and not unmasked_words.issuperset(re.findall(r"\w+", word)):
                if not lexicon.has_failure_word(word):
                    secret_positions.append(position)
                is_value = True
            terms.append(term)
            parts += [
                _format_separator(data[start:first]),
                WILDCARD if is_value else _replace_digits(word),
            ]
            start = last
        parts.append(_format_separator(data[start:end]) if is_complete else "")
        self._state.last_serial += 1
        template = Template(
            self._state.last_serial,
            tuple(terms),
            tuple(parts),
            make_excerpt(data, records.lines[index], self._settings),
            lexicon.is_failure_message(message, records.levels[index]),
        )
        return self._add_wildcards(template, secret_positions) or template

    def _find_variants(self, template: Template) -> dict[int, list[Template]]:
        """Return, by position, the templates that differ from `template` in one possible name."""
        by_position = {}
        for position, sibling_key in enumerate(template.get_sibling_keys()):
            if sibling_key in self._siblings and lexicon.may_be_name(template.tokens[position]):
                others = (self._templates[row] for row in self._siblings[sibling_key])
                by_position[position] = [
                    other
                    for other in others
                    if other.failure == template.failure
                    and lexicon.may_be_name(other.tokens[position])
                ]
        return {position: variants for position, variants in by_position.items() if variants}

    def _generalize_template(self, template: Template) -> tuple[Template, list[Template]] | None:
        """Return `template` with one more wildcard and its variants, if there are enough."""
        literal_count = sum(token != WILDCARD for token in template.tokens)
        for position, variants in self._find_variants(template).items():
            other_literals = literal_count - (template.tokens[position] != WILDCARD)
            if position == 0 or other_literals < 2:
                min_variants = _MIN_FIRST_WORD_VARIANTS
            elif _has_name_prefix(template, position):
                min_variants = _MIN_NAME_VARIANTS
            else:
                min_variants = _MIN_WORD_VARIANTS
            if other_literals and template.terms[position] and len(variants) + 1 >= min_variants:
                general = self._add_wildcards(template, [position])
                if general and general.key not in self._rows:
                    return general, variants
        return None

    def _add_wildcards(self, template: Template, positions: list[int]) -> Template | None:
        """Put wildcards at `positions`. Return None if that would exceed MAX_LAYOUTS."""
        terms, parts = list(template.terms), list(template.parts)
        for position in positions:
            terms[position], parts[2 * position + 1] = 0, WILDCARD
        general = msgspec.structs.replace(template, terms=tuple(terms), parts=tuple(parts))
        layouts = self._layouts[len(terms)]
        return general if layouts[-1] == 0 or general.layout in layouts else None

    def _insert_template(self, template: Template) -> int:
        if self._free_rows:
            row = self._free_rows.pop()
            self._templates[row] = template
        else:
            row = len(self._templates)
            self._templates.append(template)
        if row == len(self._usage):
            self._usage = np.concatenate([self._usage, np.zeros_like(self._usage)])
            self._serials = np.concatenate([self._serials, self._serials])
        self._usage[row], self._serials[row] = 0, template.serial
        self._rows[template.key], self.by_serial[template.serial] = row, template
        self._version += 1
        tokenizer.insert_entry(self._table, template.key, row)
        for sibling_key in template.get_sibling_keys():
            self._siblings.setdefault(sibling_key, []).append(row)
        self._update_layouts(template, 1)
        return row

    def _remove_template(self, template: Template) -> None:
        row = self._rows.pop(template.key)
        del self.by_serial[template.serial]
        self._version += 1
        tokenizer.remove_entry(self._table, template.key)
        for sibling_key in template.get_sibling_keys():
            self._siblings[sibling_key].remove(row)
            if not self._siblings[sibling_key]:
                del self._siblings[sibling_key]
        self._update_layouts(template, -1)
        self._released_rows.append(row)
        self._saved_templates.save(template.serial, None)

    def _update_layouts(self, template: Template, delta: int) -> None:
        if template.layout:
            length = len(template.terms)
            self._layout_counts[length] += Counter({template.layout: delta})
            # Specific layouts come first, so that an established template keeps its lines.
            layouts = sorted(self._layout_counts[length], key=lambda bits: (bits.bit_count(), bits))
            self._layouts[length] = layouts + [0] * (tokenizer.MAX_LAYOUTS - len(layouts))

    def _evict_templates(self, now: float) -> None:
        """Evict rare templates after an idle hour and others after a week, down to 90% full."""
        line_counts, last_seen = self._usage.T
        stale = now - last_seen > np.where(line_counts < 3, _HOUR, _WEEK)
        rows = [row for row in self._rows.values() if stale[row]]
        for row in rows[: len(self._rows) - self._settings.max_templates * 9 // 10]:
            self._remove_template(self._templates[row])
        # Back off while the table keeps refilling, since learning templates is expensive.
        refilled = now < self._state.next_eviction + _DAY
        interval = min(2 * self._state.eviction_interval, _DAY) if refilled else _HOUR
        self._state.eviction_interval, self._state.next_eviction = interval, now + interval

    def _export_state(self) -> _MinerState:
        rows = list(self._rows.values())
        self._state.usage = np.column_stack([self._serials[rows], self._usage[rows]])
        return self._state


def _has_name_prefix(template: Template, position: int) -> bool:
    """Return whether the text before the token at `position` suggests that it is a name."""
    separator = template.parts[2 * position]
    if separator.endswith(("'", '"')):
        return template.parts[2 * position + 2].startswith(separator[-1])
    return template.tokens[position - 1].lower() in lexicon.NAME_PREFIXES or "=" in separator


def _format_separator(separator: bytes) -> str:
    return re.sub(r" +", " ", to_printable(separator[:40].decode(errors="replace")))


def _replace_digits(word: str) -> str:
    """Replace the parts of `word` that contain digits, as in `job-7-failed`, with wildcards."""
    return re.sub(r"[A-Za-z]*+\d[A-Za-z\d]*+", WILDCARD, word[:80])
