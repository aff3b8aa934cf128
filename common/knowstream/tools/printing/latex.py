"""Text and floats for LaTeX. A figure needs the package graphicx, and nothing else needs any."""

from __future__ import annotations

import re

SIGNS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\ these two would be read as its options
    "*": "{*}",
    "\u2192": r"$\rightarrow$",
    "\u2212": "$-$",
    "\u00b7": r"$\cdot$",
    "\u03a3": r"$\Sigma$",
}
BEYOND_PDFLATEX = re.compile("[^\0-\u017f\u2013-\u2026]")  # beyond Latin letters and punctuation
COLUMN = 4 * 72  # points. Whatever is wider spans both columns of a page that has two.


def escaped(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(SIGNS))


def floating(kind: str, name: str, body: list[str], caption: str, width: float) -> str:
    """A `figure` with its caption below, or a `table` with its caption above."""
    environment = f"{kind}*" if width > COLUMN else kind
    about = [rf"\caption{{{escaped(caption)}}}", rf"\label{{{kind[:3]}:{name}}}"]
    inside = [*about, r"\smallskip", *body] if kind == "table" else [*body, *about]
    lines = [rf"\begin{{{environment}}}", r"\centering", *inside, rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"
