"""Tells whether the task's model can wait for its weights until FSDP has sharded it."""

from hookloop import Run
from hookloop_hf._model.options import Pretrained
from hookloop_hf._notices import Notices

BUILDING_HOOKS = ("build_model", "parallelize")
"""The hooks that see the model before it is sharded."""
_BLIND_INITS = (True, False, "gaussian", "orthogonal")
"""The ways to begin adapters that do not look at the base's weights."""


def can_load_in_shards(run: Run, task: Pretrained, notices: Notices, *, is_extended: bool) -> bool:
    """`is_extended` says that a subclass of the task has a hand in building the model."""
    if run.world_size == 1 or run.config.train.strategy != "fsdp":
        return False
    readers = [
        f"the plugin '{name}'"
        for name, plugin in run.plugins.items()
        if plugin is not task
        and not getattr(plugin, "observer", False)
        and any(hasattr(plugin, hook) for hook in BUILDING_HOOKS)
    ]
    if is_extended:
        readers.append(type(task).__name__)
    if task.lora and task.lora.use_dora:
        readers.append("lora.use_dora")
    if task.lora and task.lora.peft_options.get("init_lora_weights", True) not in _BLIND_INITS:
        readers.append("init_lora_weights")
    if readers:
        notices.info(
            f"each rank loads the whole model, as {readers[0]} may read it before it is sharded"
        )
    return not readers
