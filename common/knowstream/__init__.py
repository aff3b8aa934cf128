"""How a language model uses retrieved text: what the eight scripts share."""

__version__ = "0.1.0"
