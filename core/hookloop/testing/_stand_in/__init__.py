"""A second torch device that needs no hardware, on which code for accelerators can be tested."""
