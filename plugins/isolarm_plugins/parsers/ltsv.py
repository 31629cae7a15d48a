"""The `ltsv` parser."""

import re

from isolarm.api import Lines
from isolarm_plugins.parsers._logs.base import LogParser, measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.pairs import KeyOptions, assign_roles, scan_ltsv

_LINE = re.compile(rb"(?:[A-Za-z_][\w.-]*+:[^\t]*+(?:\t|\Z)){3,}+\Z")


class Ltsv(LogParser):
    """Labeled tab-separated values: `key:value` pairs with a tab between them."""

    class Options(KeyOptions, LogParser.Options):
        pass

    options: Options

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.96 * measure_match_rate(lines, _LINE.match)

    def read(self, block: Block) -> LogRecords:
        return assign_roles(block, scan_ltsv(block), self.options.build_roles())
