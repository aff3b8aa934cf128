"""The run folder: its cases and tables, resuming, shards and fingerprints."""
