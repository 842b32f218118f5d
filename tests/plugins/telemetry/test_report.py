import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest

import hookloop
from hookloop._cli.main import main
from hookloop_checkpoint import Checkpoint
from hookloop_telemetry import Telemetry
from pages import follow
from support import Regression, plugin, train

MARKUP = '<img src=x onerror="alert(1)">&amp;'


class Page(HTMLParser):
    def __init__(self, path="runs/run/telemetry/report.html"):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())

    def paths(self, kind):
        return [each["d"] for each in self.elements if each.get("class") == kind and "d" in each]


def write_rows(*rows):
    Path("runs/run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_page_marks_the_restart_and_loads_nothing(report):
    pause = plugin(on_step_end=lambda run: run.pause("the test") if run.step == 4 else None)
    for _ in range(2):
        train(None, Telemetry(), Checkpoint(), pause, steps=8, log_every=1)
    assert report()[-1] == "The page is in runs/run/telemetry/report.html"
    page = Page()
    assert page.texts.count("restarted at step 4") == 2
    losses = page.paths("curve")[0][1:].split("L")
    assert len(losses) == 8
    assert page.paths("restart")[0].split()[0] == "M" + losses[3].split()[0]
    assert {"train/loss", "val/loss", "Steps a second, by step", "paused"} <= set(page.texts)
    assert page.texts[page.texts.index("train.steps") + 1] == "8"
    assert not [each for each in page.elements if {"src", "href", "script"} & {*each, each["tag"]}]


def test_several_runs_show_where_their_configs_differ(report):
    for name, steps in (("a", 2), ("b", 3)):
        train(None, Telemetry(), steps=steps, sections={"run": {"dir": name}})
    assert report("a", "b")[-1] == "The page is in report.html"
    texts = Page("report.html").texts
    differing = texts[texts.index("Where the configs differ") + 1 : texts.index("What they share")]
    folders = [str(Path(name).resolve()) for name in "ab"]
    assert differing == ["Option", "a", "b", "run.dir", *folders, "train.steps", "2", "3"]


def test_names_from_the_user_stay_text(report):
    def name_the_split(split):
        data = yield
        return {MARKUP: data} if split == "val" else data

    config = {"run": {"dir": MARKUP}, "train": {"steps": 2, "batch_size": 4, "device": "cpu"}}
    slow = plugin(build_dataset=name_the_split)
    hookloop.train(config, task=Regression(), plugins={"t": Telemetry(), f"\x1b[2J{MARKUP}": slow})
    for runs in ([MARKUP], [MARKUP, MARKUP]):
        printed = "\n".join(report(*runs, "-o", "page.html"))
        assert "\x1b" not in printed
        assert f"\\x1b[2J{MARKUP}" in printed
        page = Page("page.html")
        assert "img" not in {each["tag"] for each in page.elements}
        assert any(text.endswith(f"val/{MARKUP}/loss") for text in page.texts)
        assert {MARKUP, f"\x1b[2J{MARKUP}"} <= set(page.texts)


def test_a_loss_that_is_not_finite_shows_as_such(report):
    train(None, Telemetry(), steps=1)
    losses = [1.0, "NaN", 2.0, "Infinity", 1e308]
    write_rows(*({"step": step, "train/loss": loss} for step, loss in enumerate(losses, 1)))
    report()
    assert Page().paths("curve")[0].count("M") == 2
    assert " not finite" in Page().texts


def test_a_long_run_makes_a_small_page(report):
    train(None, Telemetry(), steps=1)
    write_rows(*({"step": step, "train/loss": math.sin(step / 999)} for step in range(30_000)))
    report()
    assert 300 <= Page().paths("curve")[0].count("L") <= 600


def test_torn_files_are_read_up_to_the_tear(report, written):
    train(None, Telemetry(), steps=3)
    before, count = report(), len(written.spans())
    for path in (written.folder() / "rank-0.jsonl", Path("runs/run/metrics.jsonl")):
        path.write_text(path.read_text() + '{"format": 1, "na')
    written.folder(2).mkdir()
    (written.folder(2) / "rank-0.json").write_text("")
    headline, *remarks = (after := report("runs/run", "--trace", "trace.json"))[:3]
    assert [headline, *after[3:-1]] == before
    assert remarks == [
        "Left out: 1 line of metrics.jsonl that cannot be read (2).",
        "Left out: launch 2, whose rank-0.json is missing or damaged.",
    ]
    assert set(remarks) <= set(Page().texts)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == count


def test_lines_that_are_no_rows_are_named_and_the_rest_is_drawn(report):
    train(steps=1)
    lines = [
        '{"step": 1, "train/loss": 3}',
        "",
        "step,train/loss",
        "[2, 1.5]",
        '{"train/loss": 1}',
        '{"step": Infinity, "train/loss": 1}',
        '{"step": null, "train/loss": 1}',
        "[" * 100_000,
        '{"step": 3.0, "train/loss": 2, "val/loss": null, "note": "mine"}',
    ]
    Path("runs/run/metrics.jsonl").write_text("\n".join(lines))
    remark = "Left out: 6 lines of metrics.jsonl that cannot be read (3, 4, 5, 6, 7, ...)."
    assert report()[1] == remark
    assert remark in Page().texts
    assert len(Page().paths("curve")[0].split("L")) == 2


def test_a_restart_that_was_rolled_back_is_not_marked(report):
    pause = plugin(on_step_end=lambda run: run.pause("the test") if run.step % 2 == 0 else None)
    for _ in range(3):
        train(None, Telemetry(), Checkpoint(), pause, steps=8, log_every=1)
    assert main(["rollback", "runs/run", "2"]) == 0
    train(None, Telemetry(), Checkpoint(), steps=8, log_every=1)
    report()
    marks = [text for text in Page().texts if text.startswith("restarted")]
    assert marks == ["restarted at step 2"] * 2  # once in each chart


def test_a_run_without_telemetry_still_gets_its_curves(report):
    train(steps=3)
    assert "No telemetry. Declare the plugin" in report()[0]
    assert "train/loss" in Page().texts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "runs is no run folder"),
        (["runs/run", "-o", "runs/run/config.yaml"], "is no earlier page. Name another file"),
        (["runs/run", "--trace", "runs/run/metrics.jsonl"], "is no earlier trace"),
        (["runs/run", "-o", "runs"], "runs is no plain file"),
        (["runs/run", "-o", "runs/run/config.yaml/page.html"], "Choose with --output"),
    ],
)
def test_a_mistake_is_explained_and_overwrites_nothing(report, arguments, message):
    train(None, Telemetry(), steps=1)
    before = {path: path.read_bytes() for path in Path("runs/run").glob("*.*")}
    assert message in report(*arguments, code=2)[-1]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "newer hookloop-telemetry"), ({"parts_ns": None}, "cannot be read")],
)
def test_a_summary_that_is_not_understood_is_refused(report, written, change, message):
    train(None, Telemetry(), steps=1)
    (written.folder() / "rank-0.json").write_text(json.dumps(written.summary() | change))
    assert message in report(code=2)[-1]


def test_the_manual_runs(capsys):
    Path("base.yaml").write_text(
        "run: {dir: runs/run}\ntask: {use: 'support:Regression'}\n"
        "train: {steps: 12, batch_size: 4, device: cpu}\n"
    )
    follow("plugins/telemetry/README.md")
    assert "Steps kept (goodput)" in capsys.readouterr().out
    assert Path("runs/run/profiler/steps-10-12-rank-0.json").exists()
