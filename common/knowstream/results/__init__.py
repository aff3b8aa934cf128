"""The run folder, intervals and charts."""
