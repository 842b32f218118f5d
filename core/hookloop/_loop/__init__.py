"""The training loop, the owners of its state, and `run`, through which plugins see them."""
