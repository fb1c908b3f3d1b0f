"""Measures lakerun against PyIceberg and delta-rs, and against its own memory budget. Start it with `run`."""
