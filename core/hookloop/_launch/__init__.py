"""One launch: reading the config, building the loop, holding the run folder, and ending cleanly."""
