"""The `host` source."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import psutil

from isolarm.api import Batch, Samples, Series, Source
from isolarm.util.durations import sleep_until_next_period

_VIRTUAL_INTERFACES = ("lo", "veth*", "docker*", "br-*", "virbr*", "cali*", "cni*", "flannel*")
_SYSTEM_MOUNTS = ("/proc", "/sys", "/dev", "/run/", "/var/lib/kubelet", "/var/lib/docker")
_IMAGE_FILE_SYSTEMS = ("squashfs", "iso9660", "erofs", "udf")
_MEGABYTE = 1e6


def _make_series(name: str, min_change: float, **labels: str) -> Series:
    """Create a series that is anomalous only when it rises by at least `min_change`."""
    return Series(name, tuple(sorted(labels.items())), direction="up", min_change=min_change)


class Host(Source):
    """This machine's CPU, memory, load, disks and network."""

    default_by = ()
    yields_lines = False

    def read(self, position: Any) -> Iterator[Batch]:
        step = getattr(self.options, "step", None) or 10.0
        previous, previous_time = _read_counters(), time.monotonic()
        psutil.cpu_times_percent()  # each call measures the time since the previous call
        while True:
            timestamp = sleep_until_next_period(step, min_delay=min(1.0, step / 2))
            counters, now = _read_counters(), time.monotonic()
            values = _read_gauges()
            for series, total in counters.items():
                if series in previous and total >= previous[series]:
                    values[series] = (total - previous[series]) / (now - previous_time)
            previous, previous_time = counters, now
            # The values describe the step that has just ended.
            yield Batch(Samples.from_values(timestamp - step / 2, values))


def _read_gauges() -> dict[Series, float]:
    cpu, core_count = psutil.cpu_times_percent(), os.cpu_count() or 1
    iowait, steal = getattr(cpu, "iowait", 0.0), getattr(cpu, "steal", 0.0)
    gauges = {
        _make_series("cpu_percent", 20): max(0.0, 100 - cpu.idle - iowait - steal),
        _make_series("cpu_iowait_percent", 20): iowait,
        _make_series("cpu_steal_percent", 20): steal,
        _make_series("load_per_core", 0.75): os.getloadavg()[0] / core_count,
        _make_series("memory_used_percent", 3): psutil.virtual_memory().percent,
        _make_series("swap_used_percent", 5): psutil.swap_memory().percent,
    }
    devices = set()
    for disk in psutil.disk_partitions(all=True):
        is_disk = disk.device.startswith("/dev/") or disk.fstype == "zfs" or disk.mountpoint == "/"
        is_new_disk = is_disk and disk.device not in devices
        is_scratch = disk.fstype == "tmpfs" and not disk.mountpoint.startswith(_SYSTEM_MOUNTS)
        # Read-only mounts are included: a hardened systemd unit sees every disk as read-only.
        if is_scratch or (is_new_disk and disk.fstype not in _IMAGE_FILE_SYSTEMS):
            with suppress(OSError):
                used_percent = psutil.disk_usage(disk.mountpoint).percent
                gauges[_make_series("disk_used_percent", 3, mount=disk.mountpoint)] = used_percent
                devices.add(disk.device)
    return gauges


def _read_counters() -> dict[Series, float]:
    """Return the cumulative counters, each keyed by the series of its rate."""
    nics = [
        nic
        for name, nic in psutil.net_io_counters(pernic=True).items()
        if not any(fnmatchcase(name, pattern) for pattern in _VIRTUAL_INTERFACES)
    ]
    counters = {
        _make_series("network_in_mb_per_s", 10): sum(nic.bytes_recv for nic in nics) / _MEGABYTE,
        _make_series("network_out_mb_per_s", 10): sum(nic.bytes_sent for nic in nics) / _MEGABYTE,
        _make_series("network_errors_per_s", 1): sum(nic.errin + nic.errout for nic in nics),
    }
    if disks := psutil.disk_io_counters():
        counters[_make_series("disk_read_mb_per_s", 50)] = disks.read_bytes / _MEGABYTE
        counters[_make_series("disk_write_mb_per_s", 50)] = disks.write_bytes / _MEGABYTE
    return counters
