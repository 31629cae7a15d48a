"""Masked aliases for texts with secrets, which stay distinct although their masks are equal."""

from collections.abc import MutableMapping

from isolarm.util.digests import compute_digest, compute_key_id

MAX_ALIASES = 200_000
"""Beyond this count, the least recently used alias of a source is removed."""

StoredAlias = tuple[str, int]
"""The masked text, and the ordinal among the texts with that mask."""


class AliasTable:
    """The first text with a mask gets that mask, and later ones get `MASK #2` and so on.

    Unlike a digest, an ordinal is readable, and usually survives the loss of the digest key.
    """

    def __init__(self, stored: MutableMapping[str, StoredAlias]) -> None:
        """`stored` is keyed by the key's id and a digest of the unmasked text."""
        self._stored, self._key_id = stored, compute_key_id()
        # After a restore without the key, numbering restarts, so that a mask keeps its stream.
        for digest in [digest for digest in stored if not digest.startswith(self._key_id)]:
            del stored[digest]
        self._recent_digests = dict.fromkeys(stored)
        """In order of last use."""
        self._last_ordinals = dict(sorted(stored.values()))

    def get_alias(self, text: str, masked: str) -> str:
        """Return the alias of `text`, whose masked form is `masked`."""
        if masked == text:
            return text
        # A label's name may change its value's mask.
        digest = self._key_id + compute_digest(f"{masked}\0{text}")
        if (entry := self._stored.get(digest)) is None:
            self._last_ordinals[masked] = self._last_ordinals.get(masked, 0) + 1
            entry = self._stored[digest] = masked, self._last_ordinals[masked]
        self._recent_digests[digest] = self._recent_digests.pop(digest, None)
        if len(self._recent_digests) > MAX_ALIASES:
            self._evict_oldest()
        return masked if entry[1] == 1 else f"{masked} #{entry[1]}"

    def is_alias(self, text: str) -> bool:
        masked, _, ordinal = text.rpartition(" #")
        return (masked if masked and ordinal.isdecimal() else text) in self._last_ordinals

    def _evict_oldest(self) -> None:
        for digest in list(self._recent_digests)[: MAX_ALIASES // 10]:
            del self._recent_digests[digest], self._stored[digest]
        self._last_ordinals = dict(sorted(self._stored.values()))
