"""The task's model on one rank: its weights, its buffers and recomputed activations."""
