"""`knowstream.report.exhibits`, for copies of the report whose script builds its own charts."""

from __future__ import annotations

from typing import Any

import pandas as pd

from knowstream.report import paper_figures
from knowstream.report.paper_figures import Exhibit
from knowstream.run.folder import Run

globals().update({name: v for name, v in vars(paper_figures).items() if name[0] != "_"})


def panels_of(exhibit: Exhibit, rows: pd.DataFrame, layers: int) -> dict[str, Any]:
    """One run's panels in a view. Each is a list of points [x, series, mean, low, high]."""
    panels = {}
    for title, part in paper_figures.split_into_panels(exhibit, rows).items():
        points = part[[exhibit.x, exhibit.series, "mean", "low", "high"]].astype(object)
        panels[title] = points.where(points.notna(), None).to_numpy().tolist()
    return {"layers": layers, "note": paper_figures.note_on(exhibit, rows), "panels": panels}


def for_the_page(exhibit: Exhibit, runs: list[Run]) -> dict[str, Any]:
    """Each view holds a part for each run, or None. `gaps` has the command for a run with none."""
    by_name = paper_figures.views_by_name(exhibit, runs)
    views = [
        {
            "name": name,
            "runs": [
                None if rows is None else panels_of(exhibit, rows, run.info["layers"])
                for run, rows in zip(runs, parts, strict=True)
            ],
        }
        for name, parts in by_name.items()
    ]
    shown = ("title", "reading", "mark", "x", "series", "y_title")
    about = {name: getattr(exhibit, name) for name in shown}
    return about | {"views": views, "gaps": paper_figures.gaps(exhibit, runs, by_name)}
