import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.metrics import (
    average_precision_score,
    precision_recall_curve,
    roc_auc_score,
    roc_curve,
)

from isolarm.cli import main


@pytest.fixture(autouse=True)
def _use_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(name="t.csv", **columns):
    with Path(name).open("w") as file:
        for cells in [columns, *zip(*columns.values(), strict=True)]:
            print(*cells, sep=",", file=file)


def generate_requests(count=200, seed=0):
    """Row 8 is slow, and row 21 is large."""
    rng = np.random.default_rng(seed)
    duration, size = rng.normal(100, 10, count).round(1), rng.normal(50, 5, count).round(1)
    if not seed:
        duration[7], size[20] = 912, 110
    return {"response_time": duration.tolist(), "size": size.tolist()}


def make_labels(count=200):
    return [int(row in (7, 20)) for row in range(count)]


def run_score(*arguments, code=0):
    result = CliRunner().invoke(main, ["score", "t.csv", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert ("Usage: main score" in result.stderr) == (code == 2)
    return result


def get_ranking(*arguments):
    return json.loads(run_score("--json", *arguments).stdout)


def test_rows_are_ranked_with_reasons(cli):
    write_table(host=[f"web-{row}" for row in range(200)], **generate_requests())
    result = cli("score", "t.csv")
    header, first, second, *rest = result.stdout.split("\n\n")[0].splitlines()
    assert header.split()[:3] == ["row", "host", "score"]
    assert first.split()[:2] == ["8", "web-7"]
    assert "response_time is 912, usually 8" in first
    assert "size is 110" in second
    assert len(rest) == 18
    assert "Scored 200 rows of 2 columns with ensemble" in result.stderr


def test_identifier_time_and_text_columns_are_not_scored():
    write_table(
        order_id=[*range(199), 10**12],
        timestamp=np.random.default_rng(0).permutation(200) + 1_700_000_000,
        date=["2027-01-02"] * 200,
        note=["fine"] * 200,
        **generate_requests(),
    )
    result = get_ranking()
    assert result["columns"] == ["response_time", "size"]
    assert list(result["skipped_columns"].values()) == ["identifier", "time", "time", "text"]
    assert result["rows"][0]["names"]["order_id"] == "7"
    assert get_ranking("--use", "order_id")["rows"][0]["row"] == 200
    assert get_ranking("--ignore", "response_time")["rows"][0]["row"] == 21


def test_missing_cell_is_not_an_anomaly_or_a_cause():
    rng = np.random.default_rng(0)
    load = rng.uniform(0, 100, 400)
    heat = (load + rng.normal(size=400)).tolist()
    gaps = np.flatnonzero(abs(load - 15) < 1.5)
    for row in gaps:
        heat[row] = ""
    write_table(id=range(401), load=[*load, ""], heat=[*heat, "n/a"])
    result = get_ranking("--top", "0", "--detector", "knn")
    assert (result["missing_cells"], result["empty_rows"]) == (len(gaps), 1)
    for rank, row in enumerate(result["rows"]):
        if row["row"] - 1 in gaps:
            assert rank > 10
            assert [cause["metric"] for cause in row["causes"]] == ["load"]


def test_training_table_is_matched_by_name_and_excludes_anomalies():
    clean = generate_requests(seed=1)
    clean["size"][:20] = [110] * 20
    write_table(
        "train.csv",
        size=clean["size"],
        label=[1] * 20 + [0] * 180,
        response_time=clean["response_time"],
    )
    write_table(response_time=[100, 100], size=[50, 110])
    result = get_ranking("--train", "train.csv", "--threshold", "3")
    assert [(row["row"], row["flagged"]) for row in result["rows"]] == [(2, True), (1, False)]


def test_totals_row_is_excluded():
    write_table(
        **{name: [*values, round(sum(values), 1)] for name, values in generate_requests().items()}
    )
    result = get_ranking()
    assert (result["had_totals"], result["scored_rows"], result["rows"][0]["row"]) == (True, 200, 8)


def test_contamination_flags_fraction_without_splitting_ties():
    write_table(**generate_requests())
    result = get_ranking("--contamination", "0.15")
    assert result["flagging"]["flagged"] == len(result["rows"]) == 30
    write_table(value=[1] * 99 + [50], other=[2] * 100)
    assert get_ranking("--contamination", "0.1")["flagging"]["flagged"] == 1


def test_miss_cost_selects_threshold():
    labels = make_labels()
    labels[100] = 1  # an anomaly that looks like any other row
    write_table(**generate_requests(), bad=labels)
    low_cost, high_cost = (
        get_ranking("--label", "bad", "--detector", "zscore", "--miss-cost", cost)["flagging"]
        for cost in ("1", "1000")
    )
    assert (low_cost["caught"], low_cost["missed"], low_cost["false"]) == (2, 1, 0)
    assert high_cost["missed"] == 0
    assert high_cost["false"] > 0


def test_metrics_match_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    labels = (rng.random(300) < 0.2).astype(int)
    write_table(value=(3 * rng.exponential(size=300) + 4 * labels).round(), label=labels)
    result = get_ranking("--detector", "zscore", "--top", "0", "--fpr", "0.1")
    truth, scores = np.transpose([(row["anomaly"], row["score"]) for row in result["rows"]])
    precision, recall, _ = precision_recall_curve(truth, scores)
    false_rate, true_rate, _ = roc_curve(truth, scores, drop_intermediate=False)
    kth = scores[labels.sum() - 1]
    remaining_count = labels.sum() - (scores > kth).sum()
    caught_at_k = truth[scores > kth].sum() + remaining_count * truth[scores == kth].mean()
    assert result["comparison"][0] == pytest.approx(
        {
            "detector": "zscore",
            "auroc": roc_auc_score(truth, scores),
            "auprc": average_precision_score(truth, scores),
            "precision_at_k": caught_at_k / labels.sum(),
            "best_f1": max(2 * precision * recall / (precision + recall + 1e-30)),
            "recall_at_fpr": true_rate[false_rate <= 0.1].max(),
        }
    )


def test_text_labels_enable_comparison_and_learned_weights():
    write_table(**generate_requests(), verdict=[("ok", "Fraud")[label] for label in make_labels()])
    output = run_score("--label", "verdict", "--anomaly", "fraud", "--learn-weights").stdout
    assert "Weights learnt" in output
    header, *lines = output.split("\n\n")[-1].splitlines()
    assert "AUROC" in header
    assert [line.split()[1] for line in lines] == ["1.000"] * 7


def test_options_reach_detector_and_only_forests_report_paths():
    write_table(**generate_requests())
    [row] = get_ranking("--detector", "iforest", "--option", "range_aware=false", "--top", "1")[
        "rows"
    ]
    assert row["path_length"]["mean"] < row["path_length"]["typical"] / 3
    assert get_ranking("--detector", "knn")["rows"][0]["path_length"] is None


def test_control_characters_in_cells_are_removed():
    write_table(**{"no\x1b[2Jte": ["a\x1b[31m"] * 200, "si\x07ze": generate_requests()["size"]})
    result = CliRunner().invoke(main, ["score", "t.csv"], color=True)
    assert result.exit_code == 0
    assert result.output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--detector iforst", 2, "did you mean iforest"),
        ("--detector knn --option kk=3", 2, "did you mean k?"),
        ("--option trees", 2, "KEY=VALUE"),
        ("--threshold 1 --contamination 0.1", 2, "only one of"),
        ("--contamination nan", 2, "finite"),
        ("--miss-cost 5", 2, "--miss-cost needs a --label column"),
        ("--detector knn --detector lof", 2, "comparing detectors needs"),
        ("--label size", 2, "--anomaly"),
        ("--label sise", 1, "did you mean size?"),
        ("--use note", 1, "holds text"),
        ("--ignore size --ignore response_time", 1, "no column of measurements"),
        ("--train other.csv", 1, "other.csv has no column 'response_time'"),
        ("--train absent.csv", 1, "absent.csv"),
    ],
)
def test_invalid_arguments_are_reported(arguments, code, message):
    write_table(**generate_requests(), note=["fine"] * 200)
    write_table("other.csv", size=[1, 2, 3], weight=[4, 5, 6])
    assert message in run_score(*arguments.split(), code=code).stderr


def test_default_threshold_flags_only_outliers():
    write_table(**generate_requests())
    first, second, third, *_ = get_ranking()["rows"]
    assert [row["flagged"] for row in (first, second, third)] == [True, True, False]
    assert min(first["score"], second["score"]) > 3 * third["score"]
    write_table(**generate_requests(seed=1))
    assert "Flagged 0 at a score of 3.3 or more." in run_score().stdout


@pytest.mark.parametrize("values", [[1, 2], [5] * 50, [0, 1] * 25])
def test_tiny_or_constant_table_flags_nothing(values):
    write_table(value=values)
    assert get_ranking()["flagging"]["flagged"] == 0


def test_default_threshold_uses_training_row_count():
    write_table("train.csv", **generate_requests(seed=1))
    write_table(response_time=[122], size=[50])
    result = run_score("--train", "train.csv")
    assert "Scored 1 row of 2 columns" in result.stderr
    assert "Flagged 0 at a score of 3.3" in result.stdout


def test_reason_lists_in_range_columns_only_if_none_is_out_of_range():
    write_table(**generate_requests())
    for row in get_ranking("--top", "0")["rows"]:
        for cause in row["causes"]:
            is_in_range = cause["expected"][0] <= cause["value"] <= cause["expected"][1]
            is_listed = f"{cause['metric']} is" in row["reason"]
            assert is_listed == (not is_in_range or row["reason"].startswith("nothing"))
