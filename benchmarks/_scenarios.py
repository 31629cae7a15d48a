"""Generated streams with known incidents, which hold the fitted weights to documented behaviour."""

from dataclasses import dataclass, field

import numpy as np

DAY, HOUR = 86400, 3600
NOISES = {
    "Gaussian": lambda rng, size: rng.normal(50, 3, size),
    "Student's t, 3 degrees": lambda rng, size: 50 + rng.standard_t(3, size),
    "Log-normal": lambda rng, size: rng.lognormal(3, 0.6, size),
    "Poisson, mean 3": lambda rng, size: rng.poisson(3, size),
    "Poisson, mean 0.02": lambda rng, size: rng.poisson(0.02, size),
}


@dataclass
class Scenario:
    name: str
    step: float
    values: np.ndarray
    incidents: list = field(default_factory=list)
    """The first row, the row by which it must be caught, and the last row of each."""
    scored_from: int = 0
    is_count: bool = False
    feature: str | None = None
    """If set, the incidents must be caught by a vote whose first feature is this one."""


def _generate_noise(rng):
    for name, sample in NOISES.items():
        for step, days, width in [
            (10, 4, 1),
            (60, 9, 1),
            (300, 16, 1),
            (300, 16, 1),
            (60, 6, 10),
            (60, 12, 1),
        ]:
            yield Scenario(f"noise: {name}", step, sample(rng, (days * DAY // step, width)))
        yield Scenario(f"noise: young wide {name}", 60, sample(rng, (150, 100)))
        for step in (10, 60, 60, 300, 300, 300):
            yield Scenario(
                f"noise: young {name}", step, sample(rng, (min(2 * DAY // step, 3000), 1))
            )
        for step, width in [(10, 1), (60, 1), (300, 1), (10, 3), (60, 10), (300, 30)]:
            yield Scenario(f"noise: young {name}", step, sample(rng, (600, width)))


def _generate_routines(rng):
    for step in (60, 300, 3600):
        times = step * np.arange(10 * DAY // step)[:, None]
        hours, noise = times % DAY / HOUR, rng.normal(0, 1, (len(times), 3))
        wave = 100 + 30 * np.sin(2 * np.pi * times / DAY) * [1, 2, 0] + 5 * noise
        yield Scenario("daily wave", step, wave, scored_from=DAY // step)
        delays = rng.uniform(0, 0.1, 10)[times // DAY]
        job = 20 + 2 * noise + 70 * (np.abs(hours - 2.2 - delays) < 0.35)
        yield Scenario("nightly job", step, job, scored_from=3 * DAY // step)
        office = 20 + 2 * noise[:, :1] + 60 * np.clip(np.minimum(hours - 7, 20 - hours) / 2, 0, 1)
        night = (8 * DAY + 2 * HOUR) // step
        end = night + 2 * HOUR // step
        office[night:end] += 55
        yield Scenario("daytime level", step, office, [(night, end - 1, end)], 3 * DAY // step)
        if step < HOUR:
            spiky = (
                100
                + 5 * noise[:, :1]
                + rng.uniform(70, 90, times.shape) * (rng.random(times.shape) < 4 * step / DAY)
            )
            yield Scenario("daily spikes", step, spiky, scored_from=5 * DAY // step)
        growth = np.column_stack([20 + np.cumsum(1e-3 + 2e-4 * noise[:, 0]), times])
        yield Scenario("steady growth", step, growth)


def _generate_outages(rng):
    """Repeated outages, of which the smaller follow the larger."""
    for step, width in [(60, 1), (300, 1), (10, 2), (60, 3), (60, 10), (300, 30)]:
        for length, sizes in [(30, (60, 40, 50, min(11 + 2 * width, 40), 40)), (1, (16, 16, 16))]:
            if length == 1 and width > 1:
                continue
            values = rng.normal(100, 4, (2500 * len(sizes) + 2500, width))
            incidents = []
            for index, size in enumerate(sizes[: 3 if step < 60 else None]):
                first = 2500 * (index + 1) + int(rng.integers(900))
                values[first : first + length, 0] += 4 * size
                deadline = first + min(length - 1, 20)
                incidents.append((first, deadline, first + length))
            feature = "excess_16" if length > 1 else None
            yield Scenario(f"outages of {length}", step, values, incidents, feature=feature)


def _generate_changes(rng):
    def change(name, width, first, delay, added, step=60, feature=None):
        values = rng.normal(100, 5, (first + len(added), width))
        values[first:, 0] += added
        return Scenario(name, step, values, [(first, first + delay, len(values))], feature=feature)

    for width in (10, 100):
        yield change("one metric of many", width, 1400, 1, np.full(3, 60), feature="largest_record")
    for step in (10, 60, 300):
        yield change("young spike", 1, 99, 0, [100], step)
        yield change("very young spike", 1, 11, 0, [300], step)
        yield change("spike", 2, 2500, 0, [60], step, "record_all")
    for first in (50, 70, 90):
        repeat = change("young repeat", 1, 200, 0, [200])
        repeat.values[first], repeat.scored_from = 300, 100
        yield repeat
    repeat = change("early repeat", 2, 2500, 0, [80])
    repeat.values[2000:2005, 0] += 80
    repeat.scored_from = 2100
    yield repeat
    yield change("small shift", 1, 4000, 8, np.full(20, 25), feature="record_all")
    yield change("leak", 2, 5000, 750, 0.03 * np.arange(800), feature="longest_excursion")
    stuck = change("stuck", 2, 3500, 45, np.zeros(60), feature="excess_constancy")
    stuck.values[3500:, 0] = 101.5
    yield stuck
    flag = change("flag", 2, 2500, 15, np.zeros(20), feature="excess_16")
    flag.values[:, 0] = np.arange(2520) >= 2500
    yield flag
    for rate, delay in [(4, 30), (14, 4), (50, 1)]:
        counts = rng.poisson(rate, (1540, 1))
        counts[1500:] = 0
        yield Scenario(
            f"count of {rate} stops",
            60,
            counts,
            [(1500, 1500 + delay, 1540)],
            0,
            True,
            "excess_constancy",
        )
    counts = np.column_stack([rng.poisson(0.003, 2505), rng.poisson(30, 2505)])
    counts[[1500, 1507, 1520, 1522, 1540], 0] = 1
    counts[2500:] += 10
    yield Scenario("rare count", 60, counts, [(2500, 2500, 2505)], 0, True)
    counts = rng.poisson(5, (1230, 8))
    counts[:, 0] = (np.arange(1230) % 5 == 0) & (np.arange(1230) < 1200)
    yield Scenario("heartbeat stops", 60, counts, [(1200, 1220, 1230)], 0, True, "excess_constancy")
    waits = 60 * np.where(np.arange(4390) < 3800, np.arange(4390) % 200, np.arange(4390) - 3800)
    yield Scenario(
        "job stops",
        60,
        np.column_stack([waits, waits == 0]),
        [(4000, 4350, 4390)],
        3000,
        feature="longest_excursion",
    )
    shared = rng.normal(0, 10, 3600)
    values = np.column_stack([100 + shared, 50 + shared / 2, 0 * shared]) + rng.normal(
        0, 0.7, (3600, 3)
    )
    values[3500:, 1] = rng.normal(50, 4, 100)
    yield Scenario("correlation", 60, values, [(3500, 3520, 3600)], feature="excess_correlation")


def generate_scenarios():
    """Yield the scenarios. Their seeds are not those of the tests or of the noise benchmark."""
    for seed in range(1000, 1003):
        rng = np.random.default_rng(seed)
        for generate in (_generate_noise, _generate_routines, _generate_outages, _generate_changes):
            yield from generate(rng)
