"""`knowstream robustness`: the papers' claims again, under other choices."""
