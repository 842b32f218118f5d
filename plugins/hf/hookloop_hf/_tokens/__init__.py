"""Turns a sample into tokens, and marks those that the loss is on."""
