"""Loads a pretrained model, adapts it, and writes it back."""
