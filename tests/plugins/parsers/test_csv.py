import random
from collections import Counter
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from isolarm.api import InputError, Lines, ParserContext
from isolarm.state import decode, encode
from isolarm_plugins.parsers.csv import Csv

START = datetime(2027, 1, 13, 10, 0, tzinfo=UTC).timestamp()


def parse_csv(text, batch_size=None, by=(), **options):
    """Return the samples as (minute, series, value), and the skipped counts.

    With `batch_size`, the parser is saved and restored after that many lines.
    """

    def create_parser():
        return Csv(Csv.Options(**options), ParserContext(ZoneInfo("UTC"), by))

    lines = text.encode().splitlines(keepends=True)
    size, parser, parts = batch_size or len(lines), create_parser(), []
    for start in range(0, len(lines), size):
        parts.append(parser.parse(Lines(b"".join(lines[start : start + size]))))
        saved, parser = encode(parser.save()), create_parser()
        parser.restore(decode(saved))
    parts.append(parser.flush())
    samples, skipped = [], Counter()
    for part in filter(lambda part: part is not None, parts):
        skipped.update(part.skipped)
        for index, time, value in zip(part.series, part.times, part.values, strict=True):
            series = part.catalog[index]
            name = series.name + "".join(f" {key}={text}" for key, text in series.labels)
            if np.isfinite(value):
                samples.append((round((time - START) / 60, 2), name, round(float(value), 9)))
    return samples, dict(skipped)


def build_table(header, *rows, time="2027-01-13 10:{:02}:00"):
    """Build CSV text. `@` is the row's time: its index in minutes, or minute 2 for `@2`."""
    lines = [header] if header else []
    for minute, row in enumerate(rows):
        before, marker, after = row.partition("@")
        if after[:1].isdigit():
            minute, after = int(after[0]), after[1:]
        lines.append(before + time.format(minute) + after if marker else before)
    return "\n".join(lines) + "\n"


EXPECTED = [
    (minute, name, value)
    for minute, row in enumerate([(1234.5, 7), (-0.25, 12000), (3, 9)])
    for name, value in zip(["load", "hits"], row, strict=True)
]
ROWS = ["@,1234.5,7", "@,-0.25,12000", "@,3,9"]
PLAIN = build_table("time,load,hits", *ROWS)
VARIANTS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "pipes": PLAIN.replace(",", " | "),
    "spaces after commas": PLAIN.replace(",", ", "),
    "trailing delimiter": PLAIN.replace("\n", ",\n"),
    "trailing delimiter in rows only": build_table("time,load,hits", *(row + "," for row in ROWS)),
    "quoted": '"' + PLAIN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "sep line": "sep=;\n" + PLAIN.replace(",", ";"),
    "title": "Load, by minute\n\n" + PLAIN,
    "export details": "Report,,\nExported,2027-01-14,\nRows,3,\n,,\n" + PLAIN,
    "commented header": "# made by a script\n# " + PLAIN,
    "groups above": "when,figures,\n" + PLAIN,
    "units below": build_table("time,load,hits\n,%,1/s", *ROWS),
    "empty rows": PLAIN.replace("7\n", "7\n\n  \n,,\n"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "thousands points": build_table("time;load;hits", "@;1.234,5;7", "@;-0,25;12.000", "@;3;9"),
    "thousands commas": build_table("time,load,hits", '@,"1,234.5",7', '@,-0.25,"12,000"', "@,3,9"),
    "thousands spaces": build_table(
        "time;load;hits", "@;1\xa0234,5;7", "@;\u22120,25;12 000", "@;3;9"
    ),
    "units": build_table("time,load,hits", "@,1234.5 ms,7%", "@,-250 µs,12000%", "@,0.003 s,9 %"),
    "accounting": build_table("time,load,hits", "@,$1234.5,7", "@,($0.25),12 K", "@,$3,9"),
    "time last": build_table("load,hits,at", "1234.5,7,@", "-0.25,12000,@", "3,9,@"),
    "index and id": build_table(
        ",ts,load,hits,id", "0,@,1234.5,7,5", "1,@,-0.25,12000,6", "2,@,3,9,7"
    ),
    "date and time": build_table("date,time,load,hits", *ROWS, time="13/01/2027,10:{:02}"),
    "comments": build_table(
        "time,load,hits,note", ROWS[0] + ',"two\nlines, ""so"""', ROWS[1], ROWS[2] + ',a 5" pipe, b'
    ),
    "epoch milliseconds": "t,load,hits\n"
    + "".join(f"{(START + 60 * index) * 1000:.0f}{row[1:]}\n" for index, row in enumerate(ROWS)),
    "a column for each part": build_table(
        "year,month,day,hour,minute,load,hits", *ROWS, time="2027,1,13,10,{}"
    ),
    "spaces": build_table("time,load,hits", *ROWS, time="2027-01-13T10:{:02}").replace(",", " "),
    "no-break spaces": PLAIN.replace("time,load", "time\xa0stamp,\xa0load"),
    "spreadsheet days": "Date,load,hits\n"
    + "".join(f"{46400 + (600 + index) / 1440:.8f}{row[1:]}\n" for index, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("form", VARIANTS)
def test_export_variants_give_same_samples(form, batch_size):
    assert parse_csv(VARIANTS[form], batch_size) == (EXPECTED, {})
    assert Csv.sniff(Lines(VARIANTS[form].encode())) >= 0.9


def test_without_a_header_columns_are_numbered():
    assert parse_csv(build_table(None, *ROWS))[0][:2] == [
        (0, "column_2", 1234.5),
        (0, "column_3", 7),
    ]


@pytest.mark.parametrize("batch_size", [None, 1])
def test_malformed_rows_are_counted_and_skipped(batch_size):
    rows = ["@,1,", "@,NA,#DIV/0!", "@,3", "time,a,b", "@,4,5,6", "@,oops,7", '@,8,"9', "Total,1,2"]
    assert parse_csv(build_table("time,a,b", *rows, "@,10,11"), batch_size) == (
        [(0, "a", 1), (2, "a", 3), (5, "b", 7), (6, "a", 8), (8, "a", 10), (8, "b", 11)],
        {
            "repeated headers": 1,
            "rows with more cells than the header": 1,
            "rows with no readable time": 1,
            "cells that are not numbers": 2,
        },
    )


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_new_header_starts_a_new_table(batch_size):
    text = build_table("time,a", "@,1", "@,2") + build_table("b,time,a", "3,@2,4")
    assert parse_csv(text, batch_size) == ([(0, "a", 1), (1, "a", 2), (2, "b", 3), (2, "a", 4)], {})


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("header", "rows", "names"),
    [
        ("time,host,v", ["@,a,1", "@,b,1"], {"v host=a", "v host=b"}),
        ("time,q,v", ["@0,a,1", "@0,b,1", "@1,a,1", "@1,b,1"], {"v q=a", "v q=b"}),
        ("time,q,v", ["@0,a,1", "@1,a,1", "@0,b,1", "@1,b,1"], {"v q=a", "v q=b"}),
        ("time,q_id,v", ["@0,1,1", "@0,2,1", "@1,1,1", "@1,2,1"], {"v q_id=1", "v q_id=2"}),
        ("time,q,v", ["@0,0,1", "@0,1,1", "@1,0,1", "@1,1,1"], {"v q=0", "v q=1"}),
        ("time,v", ["@0,1", "@0,2", "@1,3", "@1,1", "@2,4", "@2,5"], {"v"}),
        ("time,state,v", ["@,ok,1", "@,bad,1", "@,ok,1", "@,ok,1"], {"v"}),
        ("time,trace,v", ["@0,fa,1", "@0,fb,1", "@1,fc,1", "@1,fd,1"], {"v"}),
        ("time,note,v", ["@0,a,1", "@0,b,1", "@1,a,1", "@1,b,1"], {"v"}),
        ("time,verb,v", ["@0,GET,1", "@0,GET,1", "@0,PUT,1", "@1,GET,1"], {"v"}),
        ("time,metric,value", ["@0,cpu,1", "@0,mem,1", "@1,cpu,1"], {"cpu", "mem"}),
        ("time,host,name,value", ["@0,a,cpu,1", "@0,b,mem,1"], {"cpu host=a", "mem host=b"}),
        ("time,address,v", ["@,192.168.100.200,1", "@,10.0.0.1,1", "@,10.0.0.2,1"], {"v"}),
    ],
)
def test_label_columns_are_inferred(header, rows, names, batch_size):
    samples, skipped = parse_csv(build_table(header, *rows), batch_size)
    assert ({name for _, name, _ in samples}, len(samples), skipped) == (names, len(rows), {})


def test_late_series_gets_a_label():
    rows = ["@0,a,ok,1", "@1,a,ok,2", "@2,a,ok,3", "@3,a,bad,4", "@0,b,ok,5", "@4,a,ok,6"]
    samples, _ = parse_csv(build_table("time,q,state,v", *rows), 1)
    assert [name for _, name, _ in samples] == ["v", "v", "v", "v", "v q=b", "v"]


def build_rows(count, row):
    """Build `count` rows. `row` maps an index to the row's second and its other cells."""
    return "".join(f"{int(START + second)},{rest}\n" for second, rest in map(row, range(count)))


RNG = random.Random(0)
SCATTERED = sorted(RNG.sample(range(10_000), 90))


@pytest.mark.parametrize(
    ("column", "row", "labels"),
    [
        ("q", lambda n: (n // 3 * 60 + n % 3 * 7, f"{'abc'[n % 3]},1"), "abc"),
        ("q", lambda n: (n % 30 * 60 + n // 30 * 7, f"{'abc'[n // 30]},1"), "abc"),
        ("q", lambda n: (-(n % 30) * 60 + n // 30 * 7, f"{'abc'[n // 30]},1"), "abc"),
        ("q", lambda n: (SCATTERED[n], RNG.choice(["a,1", "a,2", "b,50"])), "ab"),
        ("q", lambda n: (SCATTERED[n], f"{RNG.choice('ab')},{n % 7}"), ""),
        ("q", lambda n: (n * 60, RNG.choice(["low,1", "high,50"])), ""),
        ("q", lambda n: (n * 60, f"{'abc'[n // 30]},1"), ""),
        ("q", lambda n: (n * 60, f"id{n}x,1"), ""),
        ("weekday", lambda n: (n * 86400, f"{'mtwhfsu'[n % 7]},1"), ""),
    ],
)
def test_labels_of_interleaved_series(column, row, labels):
    samples, _ = parse_csv(f"time,{column},v\n" + build_rows(90, row))
    assert {name for _, name, _ in samples} == ({f"v q={label}" for label in labels} or {"v"})


@pytest.mark.parametrize("seed", range(20))
def test_state_column_of_unsorted_rows_is_not_a_label(seed):
    rng = random.Random(seed)
    minutes = rng.sample(range(90), 90)
    rows = build_rows(90, lambda n: (minutes[n] * 60, f"{rng.choice('aaaaaaab')},1"))
    assert {name for _, name, _ in parse_csv("time,mode,v\n" + rows)[0]} == {"v"}


def test_each_metric_of_a_long_table_has_its_own_unit():
    rows = ["@0,cpu,5%", "@0,wait,1.5 s", "@0,ping,20 ms", "@1,wait,500 ms", "@1,ping,1 s"]
    samples, _ = parse_csv(build_table("time,name,value", *rows))
    assert [value for _, _, value in samples] == [5, 1.5, 20, 0.5, 1000]


@pytest.mark.parametrize("copies", [1, 60])
@pytest.mark.parametrize(
    "cells",
    [
        {"950 kb/s": 950, "1.2 Mb/s": 1200, "-5 b/s": -0.005},
        {"950 req/s": 950, "1.2K req/s": 1200, "3M": 3e6},
        {"12 hours": 12, "1.5 days": 36, "1 week": 168},
        {"512Mi": 512, "2Gi": 2048},
        {"1.234,5 ms": 1234.5, "1.234.567": 1234567, "0,5 s": 500, "1 234,5": 1234.5, "7-": -7},
        {"$1,234.50": 1234.5, "-$2,000": -2000, "(3)": -3, "12,34,567.5": 1234567.5},
    ],
)
def test_bulk_and_per_cell_number_parsing_agree(cells, copies):
    texts = list(cells) * copies
    samples, _ = parse_csv(
        "time\tv\n" + "".join(f"{START + n}\t{x}\n" for n, x in enumerate(texts))
    )
    assert [value for _, _, value in samples] == list(cells.values()) * copies


def test_dateless_times_continue_past_midnight():
    samples, _ = parse_csv("time,v\n23:58,1\n23:59,2\n0:00,3\n")
    assert np.diff([minute for minute, _, _ in samples]).tolist() == [1, 1]


def test_by_makes_any_column_a_label():
    samples, _ = parse_csv(build_table("time,Core,v", "@,0,5", "@,1,6"), by=("core",))
    assert samples == [(0, "v core=0", 5), (1, "v core=1", 6)]


@pytest.mark.parametrize(
    ("text", "message", "option", "first"),
    [
        (build_table("time;v", "@;1,234"), "comma in '1,234' .column v.", {"decimal": ","}, 1.234),
        (build_table("time\tv", "@\t1,234"), "set decimal", {"decimal": "."}, 1234),
        ("time,v\n01/02/2027 10:00,5\n", "day or the month first", {"day_first": True}, 5),
        ("time,v\n2027w02d3,5\n", "'2027w02d3' in column time", None, None),
        ("time,v\n" + "1.79883E+12,5\n" * 3, "spreadsheet has rounded the times", None, None),
        ("a,b\n7,2\n3,4\n5,1\n", "no time column .it has a, b.", {"time_column": "a"}, 2),
    ],
)
def test_ambiguity_is_reported_and_resolved_by_option(text, message, option, first):
    with pytest.raises(InputError, match=message):
        parse_csv(text)
    if option:
        assert parse_csv(text, **option)[0][0][2] == first


def test_buffered_rows_are_saved_masked():
    parser = Csv(Csv.Options(), ParserContext(ZoneInfo("UTC")))
    parser.parse(Lines(build_table("time,q,v", "@,password=hunter2,15").encode()))
    saved = encode(parser.save())
    assert b",15\n" in saved
    assert b"hunter2" not in saved


def test_later_rows_resolve_ambiguity():
    text = "time;v\n12/01/2027 10:00;1,234\n12/01/2027 11:00;2,345\n13/01/2027 10:00;0,5\n"
    assert parse_csv(text, 1) == ([(-1440, "v", 1.234), (-1380, "v", 2.345), (0, "v", 0.5)], {})


@pytest.mark.parametrize(
    "line",
    [
        "2027-01-13 10:00:0{0},12{0} INFO started worker {0}",
        "2027-01-13 10:00:0{0},12{0} done",
        "2027-01-13 10:00:0{0},12{0} - app - INFO - got 3, 4, 5",
        "2027-01-13 10:00:0{0} | INFO | 4711 | request {0} served",
        "20270113-10:00:0{0}:606|Step_LSC|30002312|onStandStepChanged {0}",
        "2027-01-13T10:00:0{0}Z\tINFO\tserver.go:12\tlistening on {0}",
        '10.0.0.{0} - - [13/Jan/2027:10:00:00 +0000] "GET / HTTP/1.1" 200 5 "-" "X (a; b, 1)"',
        '{{"time":"2027-01-13T10:00:0{0}Z","a":{0},"b":2}}',
        "cpu,host=a idle={0},user=2 1798884000000000000",
        "hits:{0}|c|@0.5",
        "Jan 13 10:00:0{0} web sshd[1]: session opened, pid, {0}",
        "just some words {0}",
    ],
)
@pytest.mark.parametrize("count", [1, 2, 9])
def test_sniff_rejects_log_lines(line, count):
    text = "".join(line.format(number) + "\n" for number in range(count))
    assert Csv.sniff(Lines(text.encode())) < 0.5


@pytest.mark.parametrize(
    ("header", "time"),
    [
        ("year,month,day,hour,min,sec", "2027,1,13,10,{},0"),
        ("YY,MM,DD,hh,mm", "27,01,13,10,0{}"),
        ("yr,mo,dy,hr,mn,ss,msec", "2027,Jan,13,10,{},0.0,0"),
        ("day,month,year,time", "13,1,2027,10:0{}"),
        ("date,hour,minute", "13/01/2027,10,{}"),
        ("date,time", "20270113,100{}00"),
        ("date,time", "2027-01-13,100{}"),
        ("time,timezone", "2027-01-13 11:0{},Europe/Berlin"),
        ("date,time,utc_offset", "2027-01-13,15:3{},+05:30"),
        ("time", "2027-01-13 11:0{}:00 Europe/Berlin"),
        ("Time (UTC+02:00)", "2027-01-13 12:0{}"),
        ("Time (America/New_York)", "2027-01-13 05:0{}"),
        ("timestamp_MSK", "2027-01-13 13:0{}"),
        ("# Time zone: Asia/Tokyo\ntime", "2027-01-13 19:0{}"),
        ("(PDH-CSV 4.0) (India Standard Time)(-330)", "01/13/2027 15:3{}:00.000"),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_time_fields_and_zones(header, time, batch_size):
    text = f"{header},load\n" + "".join(f"{time.format(row)},{row}.5\n" for row in range(5))
    assert parse_csv(text, batch_size) == ([(row, "load", row + 0.5) for row in range(5)], {})


def test_min_beside_max_is_a_measurement():
    samples, _ = parse_csv("year,month,day,hour,min,max\n2027,1,13,10,3,7\n")
    assert samples == [(0, "min", 3), (0, "max", 7)]


def test_item_id_is_a_label_and_nanoseconds_are_not_measured():
    text = f"itemid,clock,value,ns\n7,{START:.0f},1.5,100200300\n8,{START + 60:.0f},2,77\n"
    assert parse_csv(text)[0] == [(0, "value itemid=7", 1.5), (1, "value itemid=8", 2)]
