"""Tells whether the task's model can wait for its weights until FSDP has sharded it."""

from hookloop import Run
from hookloop_hf._model.lora import Lora
from hookloop_hf._model.options import Pretrained
from hookloop_hf._notices import Notices
from hookloop_hf._outside_code import outside_implementations

_BUILDING_HOOKS = ("build_model", "parallelize")
"""The hooks that see the model before it is sharded."""
_BLIND_INITS = (True, False, "gaussian", "orthogonal")
"""The ways to begin adapters that do not look at the base's weights."""


def can_load_in_shards(run: Run, task: Pretrained, notices: Notices) -> bool:
    if run.world_size == 1 or run.config.train.strategy != "fsdp":
        return False
    readers = outside_implementations(run, _BUILDING_HOOKS)
    if task.lora:
        readers += _options_that_read_the_base(task.lora)
    if readers:
        notices.info(
            f"each rank loads the whole model, as {readers[0]} may read it before it is sharded"
        )
    return not readers


def _options_that_read_the_base(lora: Lora) -> list[str]:
    # Each of peft's variants of LoRA has a config, and some begin from the base, as KaSA does.
    found = [name for name in lora.peft_options if name.endswith("_config")]
    if lora.peft_options.get("init_lora_weights", True) not in _BLIND_INITS:
        found.append("init_lora_weights")
    if lora.use_dora:
        found.append("lora.use_dora")
    return found
