"""Fine-tunes a Hugging Face causal language model, whole or with LoRA."""

from hookloop_hf._data.sources import Source
from hookloop_hf._model.lora import Lora
from hookloop_hf._task import CausalLM

__all__ = ["CausalLM", "Lora", "Source"]
