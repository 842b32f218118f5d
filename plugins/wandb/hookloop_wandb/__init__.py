"""Sends a hookloop run to Weights & Biases, as one clean curve over any kills and resumes."""

from hookloop_wandb._plugin import WandB

__all__ = ["WandB"]
