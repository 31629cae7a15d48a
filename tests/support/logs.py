"""Synthetic logs, and an in-memory state store for simulated restarts."""

import random
import string

from isolarm.api import Record, Records
from isolarm.state import State

START = 1_700_000_040  # a multiple of 60
NAMES = ["ann", "bob", "carol", "dave", "erin", "frank", "grace", "heidi"]


def make_records(*messages):
    return Records.of(Record(message, START) for message in messages)


def generate_words(rng, count=8):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(count))


def generate_routine_message(rng):
    """Return a random routine message of a web service."""
    number = rng.randrange(100_000)
    return rng.choices(
        [
            f"served order {number} in {rng.randrange(5, 90)} ms",
            f"cache hit on item-{number}",
            f"session opened for user {rng.choice(NAMES)} from 10.0.{number % 9}.{number % 200}",
            f"wrote /var/spool/app/{number}.tmp to disk",
        ],
        [8, 5, 2, 1],
    )[0]


def generate_arrival_times(rng: random.Random, per_minute, minutes, start=0):
    """Yield the event times of a Poisson process, in seconds. `start` is in minutes."""
    now = start * 60
    while (now := now + rng.expovariate(per_minute / 60)) < (start + minutes) * 60:
        yield now


class InMemoryStore:
    def __init__(self):
        self.rows = {}
        self.state = State()

    def restart(self):
        """Commit, and return the state that a new process would load."""
        self.rows |= self.state.get_changes().values
        self.rows = {address: value for address, value in self.rows.items() if value is not None}
        self.state = State((*address, value) for address, value in self.rows.items())
        return self.state

    def dump_bytes(self):
        return b"".join(repr(address).encode() + value for address, value in self.rows.items())
