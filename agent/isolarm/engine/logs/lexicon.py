"""English word lists and classifiers for template mining."""
# ruff: noqa: SIM905

import functools
import re

from isolarm.api import Level

_STRONG_FAILURE_WORDS = """
    aborted aborting cannot corrupt corrupted crash crashed deadlock denied exhausted failed
    failing fatal killed oom outofmemory panic refused segfault segmentation traceback unable
    unavailable unhandled unhealthy unreachable
"""
# Routine messages use these too: "error reporting is on", "timeout set to 30s".
_WEAK_FAILURE_WORDS = """
    abnormal abnormally abort broken corruption couldn critical emergency err error errors
    exceeded exception fail fails failure failures fault forbidden illegal invalid lost overflow
    rejected timed timeout unauthorized unexpected unexpectedly
"""
FAILURE_WORDS = frozenset((_STRONG_FAILURE_WORDS + _WEAK_FAILURE_WORDS).split())
"""Words that never become a wildcard."""

DATE_WORDS = frozenset(
    """
    jan feb mar apr may jun jul aug sep oct nov dec january february march april june july august
    september october november december mon tue wed thu fri sat sun monday tuesday wednesday
    thursday friday saturday sunday
    """.split()
)
UNIT_WORDS = frozenset(
    """
    b kb mb gb tb kib mib gib tib byte bytes ns us ms s sec secs second seconds min mins minute
    minutes hour hours am pm utc gmt
    """.split()
)
"""Words that belong to the value token before them."""

NAME_PREFIXES = frozenset(
    "account by customer for from host named queue tenant topic user username".split()
)
"""Words that typically precede a name."""

_STOP_WORDS = frozenset(
    """
    a add all an and are at be begin by close create delete disable done down enable end false
    for from get has head in is new no not of off ok on open out patch post put read remove send
    sent set start stop success the to true up update was with write
    """.split()
)
_NEGATIVE_WORDS = frozenset(
    """
    blocked cancelled canceled declined deferred disabled discarded disconnected down dropped
    dropping empty expired false ignored ignoring miss missed missing no not offline pending retry
    retrying skipped skipping stale stopped unknown waiting
    """.split()
)
WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BENIGN_PHRASE = re.compile(
    r"\b(?:0|no|zero|without) (?:\w+ )?(?:err|fail|exce|reject|abort|timeout|lost|kill)\w*"
    r"""|\b\w+"?(?:=|: ?)"?(?:0|none|null|nil|<nil>|false)(?![\w.])"""
    r"|timeout\w*(?:[=:] ?| (?:is|of|set to) )\d|\S*/\S*",
    re.IGNORECASE,
)
_FAILURE_PHRASE = re.compile(
    r"\b(?:out of memory|no space left|(?:could|can) ?(?:not|n?'t)|timed out|not responding"
    r"|too many open|core dumped|(?:is|went|link) down|disk (?:is )?full)\b",
    re.IGNORECASE,
)
_LOGIN_PHRASE = re.compile(
    r"password|\blog(?:in|on)|authenticat|preauth|(?:invalid|illegal|unknown) user|publickey",
    re.IGNORECASE,
)


def may_be_name(word: str) -> bool:
    """Return False for verbs, stop words and failure words, which identify the event."""
    lower = word.lower()
    is_verb = len(lower) > 5 and lower.endswith(("ed", "ing"))
    return not (is_verb or lower in _STOP_WORDS or has_failure_word(word))


def are_similar(first: str, second: str) -> bool:
    """Return whether the longer message has at least half of the shorter one's keywords."""
    shorter, longer = sorted((_extract_keywords(first), _extract_keywords(second)), key=len)
    return 2 * len(shorter & longer) >= max(len(shorter), 1)


def adds_negative_word(old: str, new: str) -> bool:
    """Return whether `new` adds a negative word to `old`, as `cache miss` does to `cache hit`."""
    return not _NEGATIVE_WORDS.isdisjoint(_split_words(new) - _split_words(old))


def has_failure_word(word: str) -> bool:
    return not FAILURE_WORDS.isdisjoint(_split_words(word))


def is_failure_message(message: str, level: int) -> bool:
    if level >= Level.ERROR:
        return True
    message = _BENIGN_PHRASE.sub(" ", message)
    words = _STRONG_FAILURE_WORDS.split() if level in (Level.DEBUG, Level.INFO) else FAILURE_WORDS
    return bool(_split_words(message).intersection(words) or _FAILURE_PHRASE.search(message))


def is_login_message(message: str) -> bool:
    return _LOGIN_PHRASE.search(message) is not None


@functools.lru_cache(1024)
def _extract_keywords(text: str) -> frozenset[str]:
    return _split_words(text) - _STOP_WORDS


@functools.lru_cache(1024)
def _split_words(text: str) -> frozenset[str]:
    return frozenset(word.lower() for word in WORD_PATTERN.findall(text))
