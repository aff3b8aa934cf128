"""Means with intervals, and charts of them."""
