"""The chaos run: see `tests/chaos/run`."""
