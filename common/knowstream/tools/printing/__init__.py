"""`knowstream print`: a run's figures and summaries, made ready for a paper."""
