import math
import signal
import statistics
from pathlib import Path

import pytest

from hookloop_sweep._options import SweepOptions
from hookloop_sweep._pruning import Pruner
from hookloop_sweep._record import Record, Trial
from hookloop_sweep._results import settings_of
from hookloop_sweep._sweep import _outline
from processes import in_a_process
from support import rows
from sweeping import by_bowl, launches, results, states

RANGE = "sweep.options={task.x: {low: -4, high: 4}}"


def drawn(score, count, *arguments):
    """The settings that a search draws if `score` scores them, or gives None for a failure."""
    search = _outline("job.yaml", [f"sweep.trials={count}", *arguments]).search
    record = Record(folder=Path(), id="")
    for number in range(count):
        trial = Trial(name=str(number), options=search.draw(number, settings_of(record)))
        value = score(*map(float, trial.options.values()))
        trial.state, trial.curve = ("failed", {}) if value is None else ("finished", {1: value})
        record.trials.append(trial)
    return [tuple(map(float, trial.options.values())) for trial in record.trials]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_tpe_closes_in_on_the_best_where_random_search_does_not(mode, sign):
    def miss(search):
        arguments = RANGE, f"sweep.search={search}", f"sweep.mode={mode}"
        later = drawn(lambda x: sign * (x - 1) ** 2, 60, *arguments)[20:]
        return statistics.mean(abs(x - 1) for (x,) in later)

    assert miss("tpe") < 1.3 < miss("random")  # At random, it is 2.1 on average.


def test_tpe_learns_to_keep_away_from_where_trials_fail():
    later = drawn(lambda x: x if x > 2 else None, 60, RANGE)[20:]
    assert sum(x > 2 for (x,) in later) > 15  # Chance would give 10.


def test_draws_follow_the_scale_the_type_and_the_seed():
    space = (
        "sweep.search=random",
        "sweep.options={optimizer.lr: {low: 1e-6, high: 1, log: true}, "
        "task.n: {low: 20, high: 50, step: 8}, task.x: {low: 0.1, high: 0.45, step: 0.1}}",
    )
    rates, counts, steps = zip(*(first := drawn(lambda *_: 0, 60, *space)), strict=True)
    assert {math.floor(math.log10(rate)) for rate in rates} == {-6, -5, -4, -3, -2, -1}
    assert (set(counts), set(steps)) == ({20, 28, 36, 44}, {0.1, 0.2, 0.3, 0.4})
    assert drawn(lambda *_: 0, 3, *space) == first[:3]
    assert drawn(lambda *_: 0, 3, *space, "sweep.seed=1") != first[:3]


def test_a_small_space_is_searched_once_and_each_setting_gets_every_seed(capsys):
    arguments = "task.x=0,1,3", "run.seed=0,1", "sweep.trials=9", "sweep.startup_trials=1"
    assert by_bowl(*arguments) == 0
    assert "The options have no more settings" in capsys.readouterr().out
    found = [(row["task.x"], row["run.seed"]) for row in results().values()]
    assert found == [(x, seed) for x in "103" for seed in "01"]


def test_an_interrupted_search_draws_and_prunes_as_an_unbroken_one():
    arguments = [RANGE, "sweep.trials=6", "sweep.startup_trials=2", "sweep.prune=halving"]
    arguments.append("plugins.checkpoint=true")

    def outcome(folder):
        return {name: (row["val/bowl"], row["state"]) for name, row in results(folder).items()}

    assert by_bowl(*arguments, "run.dir=whole") == 0
    assert {state for _, state in outcome("whole").values()} == {"finished", "pruned"}
    fourth = results("whole")[sorted(results("whole"))[3]]
    Path(f"x={fourth['task.x']}@1").write_text(f"signal_the_sweep({signal.SIGKILL})")
    assert in_a_process(lambda: by_bowl(*arguments)).code == -signal.SIGKILL
    assert by_bowl(*arguments) == 0
    assert outcome("runs/job") == outcome("whole")


def test_a_pruned_trial_pauses_at_once_takes_its_other_seeds_along_and_can_go_on():
    arguments = "task.x=2,3,1", "run.seed=0,1", "plugins.checkpoint=true"
    pruning = "sweep.prune=median", "sweep.startup_trials=1", "sweep.prune_after=2"
    assert by_bowl(*arguments, *pruning) == 0
    assert {name: state for name, state in states().items() if state != "finished"} == {
        "x=3_seed=0": "pruned",
        "x=3_seed=1": "skipped",
    }
    assert rows("runs/job/x=3_seed=0")[-1]["step"] == 4
    launches()
    assert by_bowl(*arguments, *pruning) == 0
    assert launches() == []
    assert by_bowl(*arguments) == 0
    assert launches() == [("x=3_seed=0", 4), ("x=3_seed=1", 0)]


@pytest.mark.parametrize("change", ["sweep.mode=max", "sweep.prune_after=3", "task.x=3,4"])
def test_a_pruned_trial_is_judged_again_when_the_rules_or_its_rivals_change(change):
    arguments = "sweep.options={task.x: [1, 3]}", "sweep.prune=median", "sweep.startup_trials=1"
    assert by_bowl(*arguments) == 0
    assert states()["x=3"] == "pruned"
    assert by_bowl(*arguments, change) == 0
    assert states()["x=3"] == "finished"


@pytest.mark.parametrize("prune", ["median", "halving"])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_value_that_is_not_finite_is_pruned_and_gets_no_other_pruned(prune, mode, sign):
    def trial(value, state):
        made = Trial(name="", options={}, state=state)
        made.curve = {1: sign * value}
        return made

    options = SweepOptions(prune=prune, mode=mode, startup_trials=1)
    for odd in (math.nan, math.inf, -math.inf):
        pruner = Pruner(options, [trial(odd, "finished"), trial(2, "finished")])
        verdicts = [pruner.should_prune(trial(value, "running")) for value in (odd, 3, 1)]
        assert verdicts == [True, True, False]


def test_a_trial_is_not_pruned_at_its_last_step():
    pruning = "sweep.prune=median", "sweep.startup_trials=1", "sweep.prune_after=3"
    assert by_bowl("task.x=1,3", *pruning) == 0
    assert set(states().values()) == {"finished"}


def test_more_trials_are_added_and_a_narrower_range_keeps_those_inside_it():
    assert by_bowl(RANGE, "sweep.trials=2") == by_bowl(RANGE, "sweep.trials=4") == 0
    assert len(launches()) == 4
    inside = {name for name, row in results().items() if float(row["task.x"]) >= 0}
    assert 0 < len(inside) < 4
    assert by_bowl(RANGE.replace("-4", "0"), "sweep.trials=4") == 0
    assert inside < results().keys()
    assert len(launches()) == 4 - len(inside)


def test_a_search_stops_at_once_if_no_trial_logs_its_metric(capsys, caplog):
    assert by_bowl(RANGE, "sweep.trials=5", "sweep.metric=val/bwol") == 2
    assert "validation gave no 'val/bwol'. Did you mean 'val/bowl'?" in caplog.text
    assert "no trial has logged 'val/bwol'" in capsys.readouterr().err
    assert len(launches()) == 1


def test_a_draw_that_is_no_valid_config_fails_alone(monkeypatch):
    monkeypatch.setattr("hookloop_sweep._plan._SAMPLE", 0)
    for _ in range(2):
        assert by_bowl("sweep.options={task.n: {low: 12, high: 14}}", "sweep.trials=3") == 1
        causes = {row["task.n"]: row["cause"] for row in results().values()}
        assert causes["12"] == causes["14"] == ""
        assert "13 will not do" in causes["13"]
    assert len(launches()) == 2
