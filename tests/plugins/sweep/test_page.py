import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hookloop
from hookloop._cli.main import main
from hookloop_sweep import report
from hookloop_sweep._record import Record, Trial
from sweeping import sweep


def written(curves, key="task.x", folder="made"):
    """The folder of a sweep whose trials, by their values, have logged these losses."""
    record = Record(folder=Path(folder), id="", metric="val/loss")
    for number, (value, losses) in enumerate(curves.items()):
        trial = Trial(name=f"t{number}", options={key: value}, state="finished")
        record.trials.append(trial)
        record.run_dir(trial).mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"step": n, "val/loss": loss}) for n, loss in enumerate(losses, 1))
        (record.run_dir(trial) / "metrics.jsonl").write_text("\n".join(lines))
    record.save()
    return record


def charts(html):
    found = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", html, re.DOTALL))
    return {svg.get("aria-label"): svg for svg in found}


def test_report_shows_the_table_the_curves_and_the_metric_against_each_option(capsys):
    assert sweep("optimizer.lr=1e-3,1e-1", "task.n=1,2") == 0
    table = re.search(r"  # .*?\n\n", capsys.readouterr().out, re.DOTALL)[0]
    assert main(["report", "runs/job"]) == 0
    assert table in capsys.readouterr().out
    found = charts(Path("runs/job/report.html").read_text())
    assert list(found) == ["val/loss, by step", "train/loss, by step", "optimizer.lr", "task.n"]
    assert [len(svg.findall("g")) for svg in found.values()] == [4] * 4

    hookloop.train("job.yaml")  # It writes to the same folder.
    assert main(["report", "runs/job"]) == 0
    assert Path("runs/job/telemetry/report.html").exists()
    assert sweep("optimizer.lr=1e-3,1e-1", "task.n=1,2") == 0


def test_dots_lie_where_the_axes_labels_say_and_a_diverged_trial_flattens_nothing():
    rates = {f"1e-{power}": [power / 10] for power in range(1, 8)}
    written(rates | {"1": [1e9], "10": [math.nan]})
    svg = charts(report("made")[1])["task.x"]
    across = {t.text: float(t.get("x")) for t in svg.findall("text[@text-anchor='middle']")}
    down = {t.text: float(t.get("y")) - 4 for t in svg.findall("text[@text-anchor='end']")}
    dots = {g.find("title").text.split("\n")[1]: g[1] for g in svg.findall("g")}
    place = float(dots["x=1e-4"].get("cx")), float(dots["x=1e-4"].get("cy"))
    assert place == pytest.approx((across["0.0001"], down["0.4"]))
    assert [dots[f"x={x}"].get("class") for x in ("1", "10")] == ["beyond", "cross"]


def test_the_users_text_stays_text():
    text = '"</title><script>\x1b[2J&'
    record = written({text: [1.0], "b": [2.0]}, key=f"task.{text}", folder="<script>")
    record.metric, record.trials[1].state, record.trials[1].cause = "val/loss", "failed", text
    record.save()
    summary, html = report("<script>")
    assert "\x1b" not in summary
    assert "<script>" not in html
    assert "&lt;/title&gt;&lt;script&gt;" in html


@given(
    st.dictionaries(
        st.floats().map(repr) | st.sampled_from(["null", "a"]),
        st.lists(st.floats(), max_size=3),
        min_size=1,
    )
)
def test_any_numbers_are_drawn_inside_the_charts(curves):
    written(curves)
    for svg in charts(report("made")[1]).values():
        width, height = map(float, svg.get("viewBox").split()[2:])
        assert not re.search("nan|inf", "".join(path.get("d") for path in svg.iter("path")))
        for dot in svg.iter("circle"):
            assert 0 < float(dot.get("cx")) < width
            assert 0 < float(dot.get("cy")) < height
