"""What `ks.show` returns: a figure and its numbers."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import pandas as pd
import vl_convert

from knowstream.errors import UserError
from knowstream.files.storage import as_csv, write_file
from knowstream.results import charts

FORMATS = (".png", ".svg", ".pdf", ".html", ".csv")
LINE = 150  # characters of the caption
# Vega compiles its expressions with eval.
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data: blob:;
  style-src 'unsafe-inline'; script-src 'unsafe-inline' 'unsafe-eval'">
<title>{{ title }}</title>
<link rel="icon" href="data:,">
<div id="picture"></div>
<script>{{ vega | safe }}</script>
<script>
const actions = { export: true, source: false, compiled: false, editor: false };
vegaEmbed("#picture", {{ spec | tojson }}, { renderer: "svg", actions });
</script>
"""


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise UserError(f"Cannot save as {path}. Give a file that ends in {', '.join(FORMATS)}.")


class Picture:
    """`chart` is the Altair chart, and `table` has its numbers. `caption` says what was measured
    and what stands out. A notebook shows the picture when it is a cell's last value."""

    def __init__(self, chart: Any, table: pd.DataFrame, title: str, caption: list[str]) -> None:
        self.table, self.title, self.caption = table, title, "\n".join(caption)
        lines: Any = [line for sentence in caption for line in textwrap.wrap(sentence, LINE)]
        self.chart = charts.finished(chart, title, lines)

    def __repr__(self) -> str:
        return f"{self.title}\n{self.caption}"

    def _repr_svg_(self) -> str:
        return vl_convert.vegalite_to_svg(self.spec) if charts.can_draw() else ""

    @property
    def spec(self) -> dict[str, Any]:
        with alt.data_transformers.disable_max_rows():
            return self.chart.to_dict(validate=False)

    def save(self, path: str | Path) -> Path:
        """As PNG, SVG, PDF, HTML with tooltips, or CSV, by the file's ending. Returns the file,
        which is a .vl.json in place of a picture that cannot be drawn here."""
        check_format(path := Path(path).expanduser())
        if path.suffix.lower() != ".csv" and not charts.can_draw():
            path.unlink(missing_ok=True)
            path = path.with_suffix(".vl.json")
        content: str | bytes
        match path.suffix.lower():
            case ".png":
                content = vl_convert.svg_to_png(self._repr_svg_(), scale=2)
            case ".pdf":
                content = vl_convert.svg_to_pdf(self._repr_svg_())
            case ".svg":
                content = self._repr_svg_()
            case ".csv":
                content = as_csv(self.table)
            case ".json":
                content = json.dumps(self.spec)
            case _:
                page = jinja2.Template(PAGE, autoescape=True)
                content = page.render(title=self.title, spec=self.spec, vega=charts.vega_script())
        write_file(path, content)
        return path
