"""Fine-tunes Hugging Face models, whole or with LoRA."""

from hookloop_hf._data.sources import Source
from hookloop_hf._model.lora import Lora
from hookloop_hf._plugin import HuggingFace
from hookloop_hf._task import CausalLM

__all__ = ["CausalLM", "HuggingFace", "Lora", "Source"]
