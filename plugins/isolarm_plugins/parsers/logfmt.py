"""Lines of key=value pairs."""

import re

from isolarm.api import Lines
from isolarm_plugins.parsers._logs.base import LogParser, measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.pairs import KeyOptions, assign_roles, scan_logfmt

# Lines without a time or level key go to the text parser, which searches further for those.
_PAIRS = re.compile(
    rb"(?=(?:.* )?(?:t|ts|time|timestamp|level|lvl|severity)=)"
    rb'(?:\s*[\w.@-]+=(?:"(?:[^"\\]|\\.)*+"|\'[^\']*+\'(?!\S)|\S*+)){2,}+(?:\s+[\w.-]+)?\s*'
)


class Logfmt(LogParser):
    """Lines of key=value pairs, with values in double quotes where they have spaces."""

    class Options(KeyOptions, LogParser.Options):
        pass

    options: Options

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.9 * measure_match_rate(lines, _PAIRS.fullmatch)

    def read(self, block: Block) -> LogRecords:
        return assign_roles(block, scan_logfmt(block), self.options.build_roles())
