"""docs/recipes.md: each recipe runs without a warning, and does what it says."""

import torch

from pages import follow
from support import rows, weights


def test_the_recipes_work():
    page = follow("docs/recipes.md")
    runs = {name: run for name, run in page.items() if hasattr(run, "finished")}
    assert [name for name, run in runs.items() if (run.dir / "warnings.jsonl").exists()] == []
    for name in ("sam", "lbfgs", "muon", "student", "thawed", "swa"):
        assert runs[name].metrics["test/accuracy"] > 0.9, name

    fakes = runs["gan"].model.generator(torch.randn(256, 2))
    assert (fakes.mean(0) - 2).abs().max() < 1  # They began around 0.
    assert "test/distance" in runs["gan"].metrics
    assert torch.equal(weights(runs["student"].model.teacher), weights(runs["lbfgs"]))
    assert rows(runs["ppo"])[0]["train/reward"] < 0.6 < runs["ppo"].metrics["train/reward"]
    # Chunks that began from no hidden state would miss 2 targets of 12, for a loss of 0.17.
    assert runs["truncated"].metrics["train/loss"] < 0.05

    plain = page["train"]("plain", page["Classifier"](), optimizer={"use": "sgd", "lr": 0.5})
    assert not torch.allclose(weights(runs["sam"]), weights(plain), atol=1e-3)
    assert torch.equal(weights(runs["swa"]), weights(plain))
    assert runs["swa"].metrics["test/loss"] != plain.metrics["test/loss"]

    torch.manual_seed(0)
    first = weights(page["Classifier"]().build_model()[0])
    frozen = page["train"]("frozen", page["Classifier"](), page["Unfreeze"](), train={"steps": 20})
    assert torch.equal(weights(frozen.model[0]), first)
    assert not torch.equal(weights(runs["thawed"].model[0]), first)
