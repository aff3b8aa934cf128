"""Step 01 alone: data sets, retrieval, fakes, and contexts for facts."""
