"""Mask secrets and remove control characters in log text. Every pattern runs in linear time."""

import html
import re
from urllib.parse import unquote_plus

from isolarm.util.digests import compute_digest

MASK = "***"

_ANSI_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\))")
_CONTROLS = re.compile(
    "[\x00-\x08\x0e-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069"
    "\ud800-\udfff\ufeff\U000e0000-\U000e007f]"
)
_LINE_BREAKS = re.compile("[\t-\r\u2028\u2029]+")

# Matches at the start of a word, including one in camelCase.
_WORD_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
# Words after which a name describes a secret without holding it, as in `password_length`.
_METADATA_WORD = r"""(?:
    len|size|count|age|ttl|expir|polic|chang|updat|reset|requir|enabl|valid|authenticat|file|path|dir
    |name|id|ref|type|version|error|fail|attempt|check|strength|score|time|durat|latenc|total|rotat
    |store|manager|ms\b|sec
)"""
_COOKIE_NAME = r"cookies?(?:[_-]?(?:header|jar|string|value)s?)?"
_CREDENTIAL_NAME = rf"""(?:
    (?:pass(?:words?|wd|phrase|code)|secrets?)
    (?:(?:[_-]|(?-i:(?=[A-Z][a-z])))(?!{_METADATA_WORD})[a-z\d]{{1,20}}+)?
    |pwd|token|credentials?|sess(?:ion)?[_-]?id|(?:api|access|private)[_.-]?key|api[_-]?keys
    |card[_.-]?(?:number|num|no)|(?:credit|debit)[_-]?card|(?:security|card)[_.-]?code
    |{_WORD_START}(?:cv[cv]|cc[_-]?num(?:ber)?)
)"""
# These also denote harmless things, such as a cache key, so a metric's label may have them.
_AMBIGUOUS_NAME = rf"""(?:
    signature|query[_-]?string|{_WORD_START}(?:pass|pw|key|auth|otp|pin|csc|sig|jwt)
)"""
_QUALIFIER = r"""(?:
    [_-]?(?:hash|value|base|confirm(?:ation)?|new|old|current|raw|plain(?:text)?|string)|\d
)?"""
_SECRET_NAME = rf"(?:{_CREDENTIAL_NAME}|{_AMBIGUOUS_NAME}){_QUALIFIER}"
_SESSION_NAME = rf"{_WORD_START}(?:session|sid)"
_ANY_NAME = rf"(?:{_SECRET_NAME}|{_SESSION_NAME}|{_COOKIE_NAME}|authorization)"
_ASSIGNMENT = r"""\\?["']?\]?[ ]{0,8}(?:=>|:=|[=:]|%3[ad])[ ]{0,8}"""
_QUOTED = r"""\\"(?:[^\\]|\\(?!"))*+(?:\\")?|"(?:[^"\\]|\\.)*+"?|[be]?'(?:[^'\\]|\\.)*+'?"""
_MAX_NESTING_DEPTH = 4


def _build_nested_pattern(depth: int) -> str:
    """Match an object or a list. An unclosed or more deeply nested one extends to the end."""
    inner = _build_nested_pattern(depth - 1) if depth else r"[\[{].*+"
    return rf"[\[{{](?:{_QUOTED}|[^\[\]{{}}]|{inner})*+[\]}}]?"


_NESTED = _build_nested_pattern(_MAX_NESTING_DEPTH)
_SCALAR = rf"""(?:{_QUOTED}|(?:[^\s,;&]|[,;&](?!\s|$|["']?[\w-]{{1,40}}["']?[=:]))++)"""
_VALUE = rf"(?:(?:map|\w{{1,30}}[ ](?=\{{))?{_NESTED}|{_SCALAR})"
_NAME_KEYWORDS = (
    "pass pw secret token credential sig query sess key auth otp pin cv csc jwt card"
    " security ccn cc_n cc-n"
)

# Maps each pattern to prefilter keywords: it runs only on text that contains one of them.
# A match is masked, except for its group `kept`.
_PATTERNS = {
    r"(?P<kept>-----BEGIN[ A-Z]{0,30}PRIVATE[ ]KEY[ A-Z]{0,9}-----).*+": "-----",
    r"""(?P<kept>://)[^\s/:@]*+:(?!\d++(?:[/\s]|$))[^\s"]{1,300}@""": "@",
    r"(?P<kept>://)[^\s/:@]++@": "@",
    r"""(?P<kept>[\w/]\?)[\w%&=\[.-][^\s"]*+""": "?",
    r"(?P<kept>hooks\.slack\.com/|/api/webhooks/|telegram\.org/bot)[\w/:-]++": "hooks /bot",
    # A webhook of Teams, Mattermost and others: its path has a long token or a UUID.
    r"""(?P<kept>/(?:web)?hooks?(?:b2)?/)
        (?=\S{0,100}?(?:[a-z\d]{20}|-[a-f\d]{12}))[^\s"']++""": "hook",
    r"""(?P<kept>\bjdbc:oracle:\w{1,9}:|\b(?:sqlplus|sqlldr|expdp|impdp)[ ](?:-\w[ ])?)
        [^\s/@]{1,128}+/(?:"[^"]{0,128}+"|\S{1,128}(?=@)|\S++)""": "oracle sql pdp",
    rf"""(?P<kept>(?:authorization|{_COOKIE_NAME}){_ASSIGNMENT})
        (?:{_QUOTED}|{_NESTED}|(?:\\.|="[^"]*+"?|[^"])++)""": "author cookie",
    # Neither a session's attributes nor prose, as in `cannot open session: timed out`.
    rf"""(?P<kept>(?!session:[ ][a-z]++(?![\w-])){_SESSION_NAME}{_ASSIGNMENT})
        (?![\s{{\[]){_SCALAR}""": "session sid",
    r"(?P<kept>\bbearer[ ])[\w.~+/=-]{6,}+": "bearer",
    r"(?P<kept>\bbasic[ ])(?-i:(?![A-Z]?[a-z]++\b))[a-z\d+/]{8,}+=*+": "basic",
    r"""(?P<kept>;[ ]?(?:password|pwd)=)(?!/)[^;"']{1,80}(?=;)""": "password= pwd=",
    # sudo's `PWD=/root` is a directory.
    rf"(?P<kept>(?!(?-i:PWD=/)){_SECRET_NAME}{_ASSIGNMENT})(?!\s){_VALUE}": _NAME_KEYWORDS,
    rf"""(?P<kept>(?<![\w-])--?[a-z-]{{0,30}}(?:password|passwd|secret|token|key)[ ])
        (?!-){_VALUE}""": "pass secret token key",
    r"(?P<kept><(?:password|secret|token|apikey)>)[^<]++": "<",
    r"(?P<kept>\bcurl\b.{0,200}?[ ](?:-u|--user)[ ])\S++": "curl",
    r"(?P<kept>\bmysql\w{0,9}[ ].{0,200}?(?<=[ ])(?-i:-p))\S++": "mysql",
    r"(?P<kept>\b(?:sshpass|(?:docker|podman)[ ]login)\b.{0,200}?[ ]-p[ ]?)\S++": "sshpass login",
    r"(?P<kept>\"(?-i:PASS)[ ])[^\"]++": '"pass',  # an FTP command
    r"(?P<kept>\bredis-cli\b.{0,200}?[ ]-a[ ])\S++": "redis-cli",
    r"(?P<kept>)(?<![^\s=\"'])[\w.-]{1,64}:\S{1,200}?(?=@(?:tcp|unix)\()": "@tcp( @unix(",
    # A name and its value as two items, as in a tuple, a form or a container's environment.
    rf"""(?P<kept>{_SECRET_NAME}["'](?:,?[ ]?["']?value["']?[=:][ ]?|[ ](?=")))(?:{_QUOTED})""": (
        "pass pw secret token credential key auth"
    ),
    rf"""(?P<kept>[(\[]\\?["'][\w.-]{{0,40}}?{_ANY_NAME}\\?["'],[ ]?)
        (?:{_QUOTED}|\d++)""": r"""(' (" (\" [' [" [\" """,
    rf"(?P<kept>\bidentified[ ]by[ ])(?:{_QUOTED})": "identified",
    # With no `=` or `:` after the name, mask only quoted text or a token with a digit or symbol.
    rf"""(?P<kept>\b(?:password|passwd|passphrase|secret|token|api[ _-]?key)[ ](?:is[ ]|was[ ])?)
        (?:{_QUOTED}|(?=[a-z_-]*+[\d!@#$%^+])\S{{4,}}+)""": "pass secret token key",
    r"""(?P<kept>)(?<![\w-])(?-i:
        eyJ[\w-]{8,}+(?:\.[\w-]*+){0,4}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{30,}+
        |(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|[sr]k_(?:live|test)_|sk-|whsec_|npm_|hf_)
        [\w-]{10,}+)""": "eyj akia asia aiza gh _pat glpat xox k_ sk- whsec npm_ hf_",
    r"(?P<kept>)(?<![\w.-])(?-i:SG|hv[sb])\.[\w-]{20,}+(?:\.[\w-]++)?": "sg. hvs. hvb.",
    r"(?P<kept>)(?<![\w.+-])[\w.+-]++(?:@|%40)(?:[\w-]++\.)+(?!service\b)[^\W\d]{2,}+": "@ %40",
}
_SECRETS = [
    (re.compile(pattern, re.IGNORECASE | re.VERBOSE), frozenset(keywords.split()))
    for pattern, keywords in _PATTERNS.items()
]
_KEYWORDS = tuple({keyword for _, keywords in _SECRETS for keyword in keywords})
# Every field of an object with a credential's name is secret, as in `password.new`.
_SECRET_FIELD = re.compile(
    rf"{_ANY_NAME}\]?$|(?:{_CREDENTIAL_NAME}|{_COOKIE_NAME})\]?[.\[]", re.I | re.VERBOSE
)
_CREDENTIAL_LABEL = re.compile(
    rf"(?:{_CREDENTIAL_NAME}{_QUALIFIER}|{_COOKIE_NAME}|authorization)$", re.I | re.VERBOSE
)
_ADDRESS_COLON = re.compile(r"((?:^|//|@)[\w.-]++):(?=\d{2,5}(?:/|$))")
_PROTECTED_COLON = "\ue000"
"""A private-use character, which temporarily replaces a colon that is not an assignment."""
_RECORDING_RULE = re.compile(r"[\w.:-]++")
_CARD_NUMBER = re.compile(
    r"""(?<![\w.-])(?:
        [2-6]\d{3}([ -])(?:\d{4}\1\d{4}\1\d{4}(?:\1\d{3}(?![\d/]))?|\d{6}\1\d{4,5})
        |(?:[4-6]\d|2[2-7]|35)\d{14}|3[04678]\d{12,13}
    )(?!\w|\.\d)""",
    re.VERBOSE,
)
_ESCAPED_TOKEN = re.compile(
    r"""(?<![^\s"])(?=[^\s"]*?(?:%[\dA-Fa-f]{2}|&(?:quot|\#\w{1,7});))[^\s"]++"""
)
_HTML_ENTITY = re.compile(r"&#?\w{1,8};")
_MAX_DECODINGS = 3
_LONG_RUN = re.compile(r"[A-Za-z\d+/_-]{24,}+=*+")
_SAME_CLASS_RUN = re.compile(r"[a-z]+|[A-Z]+|\d+")


def to_printable(text: str) -> str:
    """Return `text` as one line, without control characters, ANSI escapes or bidi marks."""
    if text.isprintable():
        return text
    return _LINE_BREAKS.sub(" ", _CONTROLS.sub("", _ANSI_ESCAPES.sub("", text)))


def mask_secrets(text: str) -> str:
    """Make `text` printable, and mask credentials, card numbers, emails and query strings."""
    text = _mask_literal_secrets(to_printable(text))
    return _ESCAPED_TOKEN.sub(_mask_escaped_token, text) if "%" in text or "&" in text else text


def mask_label_value(name: str, value: str) -> str:
    """Mask the value of a metric's label, but not the port of an address such as `auth:8080`."""
    if value and _CREDENTIAL_LABEL.search(name):
        return MASK
    protected = _ADDRESS_COLON.sub(rf"\1{_PROTECTED_COLON}", value)
    return mask_secrets(protected).replace(_PROTECTED_COLON, ":")


def mask_metric_name(name: str) -> str:
    """Mask a metric's or a label's name. A colon in `auth:errors:rate5m` is not an assignment."""
    if _RECORDING_RULE.fullmatch(name):
        return ":".join(map(mask_secrets, name.split(":")))
    return mask_secrets(name)


def is_secret_name(name: str) -> bool:
    """Return whether the log field or column `name` denotes a secret, regardless of its value."""
    return _SECRET_FIELD.search(name) is not None


def to_stored_key(key: str) -> str:
    """Return `key`, or its digest if it has a secret. For keys of saved state."""
    return key if mask_secrets(key) == key else compute_digest(key)


def _mask_literal_secrets(text: str) -> str:
    text = _CARD_NUMBER.sub(_mask_if_card, text)
    folded = text.casefold()
    if present := [keyword for keyword in _KEYWORDS if keyword in folded]:
        for pattern, keywords in _SECRETS:
            if not keywords.isdisjoint(present):
                text = pattern.sub(_mask_match, text)
    return _LONG_RUN.sub(_mask_if_random, text)


def _mask_escaped_token(match: re.Match[str]) -> str:
    """If a URL- or HTML-escaped token has a secret, decode it and mask it from there to its end.

    Decoding may produce delimiters inside the secret, so its end is unknown.
    """
    decoded = match[0]
    for _ in range(_MAX_DECODINGS):
        decoded = unquote_plus(_HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), decoded))
    decoded = to_printable(decoded)
    if (masked := _mask_literal_secrets(decoded)) == decoded:
        return match[0]
    return masked.partition(MASK)[0] + MASK


def _mask_if_card(match: re.Match[str]) -> str:
    """Mask a number with a valid Luhn checksum. A last group of three may be the card's code."""
    digits = [int(digit) for digit in match[0] if digit.isdigit()]
    for number in (digits, digits[:16]):
        doubled = (sum(divmod(2 * digit, 10)) for digit in number[-2::-2])
        if (sum(number[::-2]) + sum(doubled)) % 10 == 0:
            return MASK
    return match[0]


def _mask_match(match: re.Match[str]) -> str:
    return match["kept"] + MASK + ("@" if match["kept"] == "://" else "")


def _mask_if_random(match: re.Match[str]) -> str:
    """Mask a run whose character class changes often, unlike a class name, path or digest."""
    run = match[0]
    if run.islower() or run.isupper():
        return run
    minority_count = min(sum(map(str.isupper, run)), sum(map(str.islower, run)))
    is_random = minority_count >= 0.15 * len(run) and len(
        _SAME_CLASS_RUN.findall(run)
    ) >= 0.42 * len(run)
    return MASK if is_random else run
