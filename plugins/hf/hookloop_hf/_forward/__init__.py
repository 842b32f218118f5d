"""Batches tokens and scores them, with no work spent on padding or on prompts' logits."""
