"""The plugin contract. `isolarm.util` and `isolarm.toolkit` are not part of it."""

from isolarm.api.alerts import Alert, Cause, Chart, PathLength
from isolarm.api.detectors import Detector
from isolarm.api.groups import ChangeEvent, Group, Suspect
from isolarm.api.options import ConfigPath, Duration, Options, Secret, Zone
from isolarm.api.plugins import InputError, Plugin, hookimpl
from isolarm.api.records import Level, Lines, Record, Records
from isolarm.api.samples import Labels, Sample, Samples, Series
from isolarm.api.sinks import DeliveryError, Sink
from isolarm.api.sources import Batch, Parser, ParserContext, Source
from isolarm.util.arrays import Floats, Ints

__all__ = [
    "Alert",
    "Batch",
    "Cause",
    "ChangeEvent",
    "Chart",
    "ConfigPath",
    "DeliveryError",
    "Detector",
    "Duration",
    "Floats",
    "Group",
    "InputError",
    "Ints",
    "Labels",
    "Level",
    "Lines",
    "Options",
    "Parser",
    "ParserContext",
    "PathLength",
    "Plugin",
    "Record",
    "Records",
    "Sample",
    "Samples",
    "Secret",
    "Series",
    "Sink",
    "Source",
    "Suspect",
    "Zone",
    "hookimpl",
]
