"""Metric exports in the layouts of real programs.

In each, one series has the values 11.5, 12.5 and 13.5 at 09:00, 09:01 and 09:02 UTC on 2026-03-14.
"""

# ruff: noqa: E501

import json
from typing import NamedTuple

START = 1773478800
VALUES = [11.5, 12.5, 13.5]
EPOCHS = [START, START + 60, START + 120]
ISO_TIMES = [f"2026-03-14T09:0{minute}:00Z" for minute in range(3)]
POINTS = list(zip(EPOCHS, ISO_TIMES, VALUES, strict=True))


class Export(NamedTuple):
    text: str
    series: str
    """The expected series, as `name label=value`."""
    series_count: int = 1


def repeat_rows(template):
    """Format `template` for each point. `m` is the minute, `t` the Unix time and `v` the value."""
    points = enumerate(zip(EPOCHS, VALUES, strict=True))
    return "".join(template.format(m=m, t=t, v=v) + "\n" for m, (t, v) in points)


BANNER = "Linux 6.1.0-18-amd64 (web1) \t03/14/2026 \t_x86_64_\t(2 CPU)\n\n"
VMSTAT_HEADER = (
    "procs -----memory---- -system-- --cpu-- -----timestamp-----\n"
    " r  b   swpd     free   in   cs   us sy                 CET\n"
)
REPORTS = {
    "sar": Export(
        BANNER
        + "08:50:00 AM  LINUX RESTART\t(2 CPU)\n\n08:59:00 AM     CPU     %user     %idle\n"
        + repeat_rows(
            "09:0{m}:00 AM     all     {v}     80.00\n09:0{m}:00 AM       0      1.00     70.00"
        )
        + "Average:        all     12.50     80.00\n\n08:59:00 AM       tps      rtps\n"
        + repeat_rows("09:0{m}:00 AM      3.00      1.00")
        + "Average:         3.00      1.00\n",
        "%user CPU=all host=web1",
        6,
    ),
    "sar in German": Export(
        "Linux 6.1.0 (web1) \t14.03.2026 \t_x86_64_\t(2 CPU)\n\n08:59:00      runq-sz   ldavg-1\n"
        + repeat_rows("09:0{m}:00            2     {v}0").replace(".", ",")
        + "Durchschn.:         2     12,50\n",
        "ldavg-1 host=web1",
        2,
    ),
    "mpstat": Export(
        BANNER
        + repeat_rows("08:59:00     CPU    %usr   %idle\n09:0{m}:00     all   {v}   80.00\n"),
        "%usr CPU=all host=web1",
        2,
    ),
    "pidstat": Export(
        BANNER
        + repeat_rows("# Time  UID  PID  %usr  CPU  Command\n {t}  0  640  {v}  {m}  nginx -g 2\n"),
        "%usr Command=nginx -g 2 PID=640 UID=0 host=web1",
    ),
    "iostat": Export(
        BANNER
        + repeat_rows(
            "03/14/2026 09:0{m}:00 AM\navg-cpu:  %user   %idle\n           3.00   90.00\n\n"
            "Device             tps    kB_read/s\nsda              {v}        40.00\n\n"
        ),
        "tps Device=sda host=web1",
        4,
    ),
    "vmstat": Export(
        repeat_rows(VMSTAT_HEADER + " 1  0      0   812340  210  430 {v}  1 2026-03-14 10:0{m}:00"),
        "us",
        8,
    ),
    "vmstat through ts": Export(
        "Mar 14 09:00:00 procs ---memory--- --cpu--\nMar 14 09:00:00  r  b  free  us\n"
        + repeat_rows("Mar 14 09:0{m}:00  1  0  8123 {v}"),
        "us",
        4,
    ),
    "dstat": Export(
        "----system---- --total-cpu-usage-- -dsk/total- --io/total- ---load-avg---\n"
        "     time     |usr sys idl wai stl| read  writ| read  writ| 1m   5m  15m \n"
        + repeat_rows("14-03 09:0{m}:00|  3   1  96   0   0|  12k  100B|   0  2.00 |{v} 0.20 0.30"),
        "1m",
        12,
    ),
    "date and free": Export(
        repeat_rows(
            "Sat Mar 14 09:0{m}:00 UTC 2026\n               total        used        free\n"
            "Mem:            7941        {v}        4000\nSwap:           1024           0"
        ),
        "used name=Mem",
        5,
    ),
    "date and df": Export(
        repeat_rows(
            "2026-03-14T09:0{m}:00+00:00\nFilesystem  Size  Used Avail Use% Mounted on\n"
            "/dev/sda1    40G  4.1G   36G {v}% /"
        ),
        "Use% Filesystem=/dev/sda1 Mounted on=/",
        4,
    ),
    "nvidia-smi dmon": Export(
        "#Date       Time        gpu   pwr  gtemp  mtemp\n#YYYYMMDD   HH:MM:SS    Idx     W      C      C\n"
        + repeat_rows(" 20260314   09:0{m}:00      0  {v}     48      -"),
        "pwr gpu=0",
        2,
    ),
    "mongostat": Export(
        "insert query command dirty vsize qrw conn                time\n"
        + repeat_rows("    *0  {v}     2|0  0.1% 1.5G 0|0    4 Mar 14 09:0{m}:00.000"),
        "query",
        5,
    ),
    "rrdtool fetch": Export(
        "                 load\n\n" + repeat_rows("{t}: {v:.10e}") + f"{START + 180}: -nan\n",
        "load",
    ),
    "influx": Export(
        "name: cpu\ntime                host region usage\n----                ---- ------ -----\n"
        + repeat_rows("{t}000000000 web1 north  {v}"),
        "usage host=web1 region=north",
    ),
    "zabbix": Export(
        "web1: CPU utilization\n" + repeat_rows("2026-03-14 12:0{m}:00 {t} {v}"),
        "web1: CPU utilization",
    ),
    "atop -P": Export(
        "RESET\n" + repeat_rows("CPL web1 {t} 2026/03/14 10:0{m}:00 60 2 {v} 0.20 0.30 4100\nSEP"),
        "column_5 column_1=CPL column_2=web1",
        6,
    ),
    "atopsar": Export(
        "web1  6.1.0  #1 SMP  x86_64  2026/03/14\n\n"
        "-------------------------- analysis date: 2026/03/14 --------------------------\n\n"
        "08:59:00  pswch/s devintr/s  loadavg1   _load_\n"
        + repeat_rows("09:0{m}:00      430       210     {v}"),
        "loadavg1",
        3,
    ),
    "vmstat -d": Export(
        repeat_rows(
            "disk- ---reads--- --writes--- -----timestamp-----\n"
            "       total   ms  total   ms                 UTC\n"
            "sda     {v}    1      2    3 2026-03-14 09:0{m}:00"
        ),
        "reads.total name=sda",
        4,
    ),
    "top": Export(
        repeat_rows(
            "top - 09:0{m}:00 up 5 days,  2:08,  1 user,  load average: {v}, 0.20, 0.30\n"
            "Tasks: 126 total,   1 running, 125 sleeping\n%Cpu(s):  3.0 us,  1.0 sy, 96.0 id\n"
            "MiB Swap:   0.0 total,   0.0 free,   0.0 used.  2248.5 avail Mem\n\n"
            "  PID USER  PR  NI   RES S  %CPU    TIME+ COMMAND\n"
            "  640 root  20   0  1.1g R  52.9  0:34.48 nginx\n"
        ),
        "load1",
        14,
    ),
    "uptime": Export(
        repeat_rows(" 09:0{m}:00 up 5 days,  2:08,  1 user,  load average: {v}, 0.20, 0.30"),
        "load1",
        3,
    ),
    "negative numbers": Export(
        "time offset load bytes\n" + repeat_rows("2026-03-14 09:0{m}:00 -5 {v} 1500000000"),
        "load",
        3,
    ),
    "no header": Export(repeat_rows("2026-03-14 09:0{m}:00 {v} 7"), "column_1", 2),
}

NMON = Export(
    "AAA,progname,nmon\nAAA,host,web1\nCPU_ALL,CPU Total web1,User%,Busy,CPUs\n"
    'DISKBUSY,Disk %Busy web1,sda\nBBBP,000,/etc/release,"Debian"\n'
    + repeat_rows(
        "ZZZZ,T000{m},09:0{m}:00,14-MAR-2026\nCPU_ALL,T000{m},{v},,2\nDISKBUSY,T000{m},1.0"
    ),
    "CPU_ALL.User% host=web1",
    3,
)

TABLES = {
    "sadf -d": Export(
        "# hostname;interval;timestamp;runq-sz;ldavg-1\n"
        + repeat_rows("web1;60;2026-03-14 09:0{m}:00 UTC;2;{v}"),
        "ldavg-1 hostname=web1",
        3,
    ),
    "dstat --output": Export(
        '"Dstat 0.7.4 CSV output"\n"Host:","web1",,,,"User:","root"\n'
        '"Cmdline:","dstat -t",,,,"Date:","14 Mar 2026 09:00:00 UTC"\n\n'
        '"system","total cpu usage",\n"time","usr","sys"\n' + repeat_rows("14-03 09:0{m}:00,{v},1"),
        "usr",
        2,
    ),
    "date fields with spaces": Export(
        "#YY  MM DD hh mm WDIR WSPD\n" + repeat_rows("2026 03 14 09 0{m}  120 {v}"), "WSPD", 2
    ),
    "collectd": Export("epoch,value\n" + repeat_rows("{t}.000,{v}"), "value"),
    "graphite": Export(repeat_rows("web1.load,2026-03-14 09:0{m}:00,{v}"), "column_3"),
    "nvidia-smi": Export(
        "timestamp, name, utilization.gpu [%]\n"
        + repeat_rows("2026/03/14 09:0{m}:00.000, NVIDIA A10, {v} %"),
        "utilization.gpu [%]",
    ),
    "influxdb": Export(
        "#group,false,false,true,true,false,false,true,true,true\n"
        "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string,string\n"
        "#default,_result,,,,,,,,\n,result,table,_start,_stop,_time,_value,_field,_measurement,host\n"
        + repeat_rows(
            ",,0,2026-03-14T08:00:00Z,2026-03-14T10:00:00Z,2026-03-14T09:0{m}:00Z,{v},load1,system,web1"
        ),
        "load1 host=web1",
    ),
    "aws --output text": Export(
        "CPUUtilization\n" + repeat_rows("DATAPOINTS\t{v}\t2026-03-14T09:0{m}:00+00:00\tPercent"),
        "column_2",
    ),
    "psql": Export(
        "          time          | load \n------------------------+------\n"
        + repeat_rows(" 2026-03-14 10:0{m}:00+01 | {v}")
        + "(3 rows)\n",
        "load",
    ),
    "mysql": Export(
        "+---------------------+------+\n| time                | load |\n+---------------------+------+\n"
        + repeat_rows("| 2026-03-14 09:0{m}:00 | {v} |")
        + "+---------------------+------+\n",
        "load",
    ),
    "k6": Export(
        "metric_name,timestamp,metric_value,check,error,method,status\n"
        + repeat_rows("http_req_duration,{t},{v},,,,"),
        "http_req_duration",
    ),
    "locust": Export(
        "Timestamp,User Count,Type,Name,Requests/s,50%\n"
        + repeat_rows("{t},10,,Aggregated,{v},N/A"),
        "Requests/s",
        2,
    ),
}

_DOCUMENTS = {
    "prometheus": (
        {"status": "success", "data": {"resultType": "matrix", "result": [
            {"metric": {"__name__": "load1", "job": job}, "values": [[t, str(v + extra)] for t, _, v in POINTS]}
            for job, extra in [("node", 0), ("other", 5)]]}},
        "load1 job=node", 2),
    "victoriametrics": (
        {"metric": {"__name__": "load1", "job": "node"}, "values": VALUES,
         "timestamps": [1000 * t for t in EPOCHS]},
        "load1 job=node"),
    "cloudwatch statistics": (
        {"Label": "CPU", "Datapoints": [
            {"Timestamp": iso_time, "Average": v, "Unit": "Percent"} for _, iso_time, v in POINTS[::-1]]},
        "CPU.Average"),
    "cloudwatch data": (
        {"MetricDataResults": [{"Id": "m1", "Label": "CPU", "Timestamps": ISO_TIMES[::-1],
                                "Values": VALUES[::-1], "StatusCode": "Complete"}], "Messages": []},
        "CPU"),
    "graphite": (
        [{"target": "web1.load", "tags": {"name": "web1.load"},
          "datapoints": [[None, START - 60], *([v, t] for t, _, v in POINTS)]}],
        "web1.load"),
    "influxdb": (
        {"results": [{"statement_id": 0, "series": [
            {"name": "cpu", "tags": {"dc": "north"}, "columns": ["time", "host", "usage"],
             "values": [[iso_time, "web1", v] for _, iso_time, v in POINTS]}]}]},
        "cpu.usage dc=north host=web1"),
    "datadog": (
        {"status": "ok", "from_date": 1000 * START, "message": "", "series": [
            {"metric": "system.load.1", "scope": "host:web1", "tag_set": ["host:web1"],
             "start": 1000 * START, "interval": 60, "length": 3, "attributes": {},
             "unit": [{"name": "percent", "scale_factor": 1.0}, None],
             "pointlist": [[1000.0 * t, v] for t, _, v in POINTS]}]},
        "system.load.1 host=web1"),
    "datadog v2": (
        {"data": {"type": "timeseries_response", "attributes": {
            "series": [{"group_tags": ["host:web1"], "query_index": 0}],
            "times": [1000 * t for t in EPOCHS], "values": [VALUES]}}},
        "value host=web1"),
    "new relic": (
        {"metric_data": {"from": ISO_TIMES[0], "to": ISO_TIMES[2], "metrics": [
            {"name": "HttpDispatcher", "timeslices": [
                {"from": iso_time, "to": ISO_TIMES[2], "values": {"call_count": v}} for _, iso_time, v in POINTS]}]}},
        "HttpDispatcher.call_count"),
    "nrql": (
        {"data": {"nrql": {"results": [
            {"beginTimeSeconds": t, "endTimeSeconds": t + 60, "average.duration": v} for t, _, v in POINTS]}}},
        "average.duration"),
    "azure": (
        {"cost": 2, "timespan": f"{ISO_TIMES[0]}/{ISO_TIMES[2]}", "interval": "PT1M", "value": [
            {"id": "/subscriptions/1/metrics/CPU", "type": "Microsoft.Insights/metrics", "unit": "Percent",
             "name": {"value": "Percentage CPU", "localizedValue": "Percentage CPU"},
             "timeseries": [{"metadatavalues": [{"name": {"value": "lun"}, "value": "0"}], "data": [
                 {"timeStamp": iso_time, "average": v, "total": None} for _, iso_time, v in POINTS]}]}]},
        "Percentage CPU.average lun=0"),
    "log analytics": (
        {"tables": [{"name": "Perf", "columns": [{"name": "TimeGenerated", "type": "datetime"},
                                                 {"name": "load", "type": "real"}],
                     "rows": [[iso_time, v] for _, iso_time, v in POINTS]}]},
        "Perf.load"),
    "google cloud": (
        {"timeSeries": [
            {"metric": {"type": "compute.googleapis.com/cpu", "labels": {"instance_name": "web1"}},
             "resource": {"type": "gce_instance", "labels": {"zone": "b"}}, "metricKind": "GAUGE",
             "points": [{"interval": {"startTime": ISO_TIMES[0], "endTime": iso_time},
                         "value": {"doubleValue": v}} for _, iso_time, v in POINTS[::-1]]}]},
        "compute.googleapis.com/cpu instance_name=web1 zone=b"),
    "netdata": (
        {"labels": ["time", "user", "system"], "data": [[t, v, 1] for t, _, v in POINTS[::-1]]},
        "user", 2),
    "elasticsearch": (
        {"took": 3, "hits": {"total": {"value": 9}, "hits": []}, "aggregations": {"hosts": {"buckets": [
            {"key": "web1", "doc_count": 9, "per_minute": {"buckets": [
                {"key_as_string": iso_time, "key": 1000 * t, "doc_count": 3, "load": {"value": v}}
                for t, iso_time, v in POINTS]}}]}}},
        "load key=web1", 2),
    "grafana": (
        {"results": {"A": {"status": 200, "frames": [
            {"schema": {"refId": "A", "meta": {"type": "timeseries-multi"}, "fields": [
                {"name": "Time", "type": "time"}, {"name": "load1", "type": "number", "labels": {"job": "node"}}]},
             "data": {"values": [[1000 * t for t in EPOCHS], VALUES]}}]}}},
        "load1 job=node"),
    "opentsdb": (
        [{"metric": "sys.load", "tags": {"host": "web1"}, "aggregateTags": [],
          "dps": {str(t): v for t, _, v in POINTS}}],
        "sys.load host=web1"),
    "dynatrace": (
        {"totalCount": 1, "result": [{"metricId": "builtin:host.cpu", "data": [
            {"dimensionMap": {"host": "H1"}, "timestamps": [1000 * t for t in EPOCHS], "values": VALUES}]}]},
        "builtin:host.cpu host=H1"),
    "zabbix": (
        {"jsonrpc": "2.0", "id": 1, "result": [
            {"itemid": "4401", "clock": str(t), "value": str(v), "ns": "100200"} for t, _, v in POINTS]},
        "value itemid=4401"),
    "rrdtool xport": (
        {"about": "RRDtool graph JSON output",
         "meta": {"start": START, "end": EPOCHS[2], "step": 60, "legend": ["load"]},
         "data": [[v] for v in VALUES]},
        "load"),
    "sadf -j": (
        {"sysstat": {"hosts": [{"nodename": "web1", "file-date": "2026-03-14", "statistics": [
            {"timestamp": {"date": "2026-03-14", "time": iso_time[11:19], "utc": 1, "interval": 60},
             "cpu-load": [{"cpu": "all", "user": 1}, {"cpu": "0", "user": v}], "queue": {"blocked": 0}}
            for _, iso_time, v in POINTS]}]}},
        "cpu-load.user cpu=0 nodename=web1", 3),
    "otlp": (
        {"resourceMetrics": [{
            "resource": {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]},
            "scopeMetrics": [{"scope": {"name": "sdk"}, "metrics": [{"name": "load", "gauge": {"dataPoints": [
                {"attributes": [{"key": "cpu", "value": {"intValue": "0"}}], "asDouble": v,
                 "startTimeUnixNano": f"{START}000000000", "timeUnixNano": f"{t}000000000"}
                for t, _, v in POINTS]}}]}]}]},
        "load cpu=0 service.name=shop"),
    "collectd": (
        [{"values": [v, 0.2], "dstypes": ["gauge", "gauge"], "dsnames": ["shortterm", "midterm"],
          "time": t, "interval": 60.0, "host": "web1", "plugin": "load", "plugin_instance": "",
          "type": "load", "type_instance": ""} for t, _, v in POINTS],
        "load.load.shortterm host=web1", 2),
    "pandas": ({"load": {str(1000 * t): v for t, _, v in POINTS}}, "load"),
    "pandas split": (
        {"columns": ["load"], "index": [1000 * t for t in EPOCHS], "data": [[v] for v in VALUES]}, "load"),
    "stated zone": (
        {"timezone": "Europe/Berlin", "hourly": {
            "time": [f"2026-03-14T10:0{minute}" for minute in range(3)], "temperature": VALUES}},
        "temperature"),
    "pairs": ([[t, v] for t, _, v in POINTS], "value"),
}  # fmt: skip
DOCUMENTS = {
    name: Export(json.dumps(document) + "\n", *expected)
    for name, (document, *expected) in _DOCUMENTS.items()
}
