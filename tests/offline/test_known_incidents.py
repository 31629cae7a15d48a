import pytest

from isolarm.api import InputError
from isolarm.offline.known_incidents import read_periods
from support.parsing import UTC, to_unix

START, END = to_unix("2027-01-13 10:00"), to_unix("2027-01-13 10:30")


@pytest.fixture
def parse_periods(tmp_path):
    def read_text(text):
        (tmp_path / "known.csv").write_text(text)
        return read_periods(tmp_path / "known.csv", "app", UTC)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "id,backend,first,last\n7,db,2027-01-13 10:00,2027-01-13 10:30\n",
        "```\nstart,end\n2027-01-13 10:00,2027-01-13 10:30\n```\n",
        "start,end\n46400.416666667,46400.4375\n",
        f"from,to\n{START * 1000:.0f},{END * 1000:.0f}\n",
        "Date,Start,End\n13/01/2027,10:00,10:30\n",
        "Start date,Start time,End date,End time\n2027-01-13,10:00,2027-01-13,10:30\n",
        "start,end,label\n2027-01-13 10:00,2027-01-13 10:30,1\n2027-01-14,2027-01-15,0\n",
        "start,end,source\n2027-01-13 10:00,2027-01-13 10:30,app\n2027-01-14,2027-01-15,web\n",
        "time,value,is_anomaly\n"
        + "".join(f"{START + 900 * row:.0f},40000,{int(0 <= row <= 2)}\n" for row in range(-2, 5)),
    ],
)
def test_equivalent_formats_give_same_period(parse_periods, text):
    assert parse_periods(text) == [(START, END)]


def test_single_column_of_times_and_dates(parse_periods):
    midnight = to_unix("2027-01-14")
    assert parse_periods("when\n2027-01-13 10:00\n2027-01-14\n") == [
        (START, START),
        (midnight, midnight + 86400),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,duration\n2027-01-13 10:00,30\n", "end, not its duration"),
        ("start,end\n01/02/2027,01/02/2027\n", "'01/02/2027' has the day or the month first"),
        ("start,end\n2027-01-13 10:00,2027-01-13 09:00\n", "row 1 ends before it starts"),
        ("what,why\nslow,disk\n", "row 1: 'slow' is not a time"),
    ],
)
def test_invalid_table_is_reported(parse_periods, text, message):
    with pytest.raises(InputError, match=message):
        parse_periods(text)
