import dataclasses
import re
import shutil

import torch
import transformers

from pages import follow
from support import ROOT, rows

PAGE = "docs/from-hf-trainer.md"


def test_the_ported_script_ends_with_trainers_weights():
    follow(PAGE)  # the page compares them itself
    assert (rows("runs/ported")[-1]["step"], rows("runs/stopped")[-1]["step"]) == (4, 1)


def test_the_page_on_models_works(base):
    shutil.copytree(base, "my-model")
    scope = follow("docs/hf-models.md")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("merged")
    ids = torch.arange(4, 9)[None]
    assert (merged.config.num_labels, merged.dtype) == (3, torch.bfloat16)
    torch.testing.assert_close(scope["tuned"](ids).logits, scope["run"].model.eval()(ids).logits)


def test_the_tables_name_what_trainer_has():
    left = "".join(re.findall(r"^\|(.*?)\|", (ROOT / PAGE).read_text(), re.M))
    known = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    known |= {*dir(transformers.TrainerCallback), *dir(transformers.Trainer), "compute_metrics"}
    assert set(re.findall(r"`([a-z]\w+)`", left)) - known == set()
