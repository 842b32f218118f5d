import os
from pathlib import Path

import attrs
import pytest

from hookloop import ConfigError, ConfigTemplate, RawValue

JOB = "task: {use: support:Regression}\ntrain: {steps: 4}\n"


@attrs.frozen
class Mine:
    values: list[RawValue] = attrs.field(factory=list)
    count: int = 1


def template(text, path="job.yaml"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(JOB + text)
    return ConfigTemplate(path, sections=["mine"])


def test_neither_an_edit_nor_an_earlier_variation_reaches_the_next():
    job = template("optimizer: {lr: 0.5}\n")
    Path("job.yaml").unlink()
    config, maths = job.resolve(["optimizer.lr=1e-4", "train.workers=2"])
    assert (config["optimizer"]["lr"], config["run"]["dir"]) == (1e-4, os.path.abspath("runs/job"))
    assert maths == {
        "schedule.use": "constant",
        "optimizer.use": "adamw",
        "optimizer.lr": 1e-4,
        "task.use": "support:Regression",
    }
    config, _ = job.resolve()
    assert (config["optimizer"]["lr"], config["train"]["workers"]) == (0.5, 0)


def test_a_section_is_read_with_its_bases_and_overrides_and_before_the_rest_is_valid():
    Path("base.yaml").write_text("mine: {values: [a]}\nrun: {seed: '${NOT_SET_ANYWHERE}'}")
    job = template("extends: base.yaml\nmine: {count: 2}\n")
    mine = job.section("mine", Mine, ["mine.count=3"])
    assert ([*map(str, mine.values)], mine.count) == (["a"], 3)
    with pytest.raises(ConfigError, match=r"job.yaml:3: mine: unknown option 'cuont'"):
        template("mine: {cuont: 2}").section("mine", Mine)


def test_a_raw_value_gets_the_type_of_its_key_and_keeps_its_line_and_folder(monkeypatch):
    monkeypatch.setenv("ODD", "${ODDER}")
    job = template("mine:\n  values:\n  - 1.10\n  - ./start\n  - ${ODD}\n", "configs/job.yaml")
    number, path, odd = job.section("mine", Mine).values
    config, _ = job.resolve([("train.clip_norm", number), ("train.shard", number)])
    assert (config["train"]["clip_norm"], config["train"]["shard"]) == (1.1, ["1.10"])
    assert job.resolve([("train.shard", odd)])[0]["train"]["shard"] == ["${ODDER}"]
    config, _ = job.resolve([("plugins.checkpoint.init_from", path)])
    assert config["plugins"]["checkpoint"]["init_from"] == os.path.abspath("configs/start")
    with pytest.raises(ConfigError, match=r"job.yaml:5: train.steps: expected a whole number"):
        job.resolve([("train.steps", number)])
    with pytest.raises(ConfigError, match=r"job.yaml:5: train: unknown option 'stepz'"):
        job.resolve([("train.stepz", number)])


@pytest.mark.parametrize("text", ["1e-4", '"a,b"', "[0.9, [x]]", '{use: sgd, name: "1"}', "null"])
def test_a_raw_value_is_spelt_as_an_override(text):
    assert str(template(f"mine: {{values: [{text}]}}").section("mine", Mine).values[0]) == text


def test_a_resolved_config_reads_back_from_its_yaml():
    config, maths = template("").resolve(["train.shard=['1e-4', '$${A}']"])
    Path("again.yaml").write_text(ConfigTemplate.to_yaml(config))
    assert ConfigTemplate("again.yaml").resolve() == (config, maths)
