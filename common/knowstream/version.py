"""The version of knowstream."""

__version__ = "0.1.0"
