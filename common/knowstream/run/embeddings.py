"""How much the embeddings of each data set's subjects vary, by which noise on them is scaled."""

from __future__ import annotations

from typing import Any

from knowstream.model.tokens import Tokens
from knowstream.run.engine import Engine


def measure(model: Any, cases: list[Tokens], cells: Any) -> list[dict[str, float]]:
    """Each "case" holds all tokens of a data set's subjects. Travels to the server."""
    return [{case.key[0]: float(model.embed(case.prompt).float().std())} for case in cases]


def spread(engine: Engine, datasets: set[str]) -> dict[str, float]:
    """The standard deviation of the entries, measured once and kept in run.json. The questions
    stand in where a data set has no subjects. A dry run measures none, and gets zeros."""
    run = engine.run
    if (missing := datasets - run.info.get("sigma", {}).keys()) and not engine.options.dry_run:
        from knowstream.model.jobs import Item, Task

        items: list[Item] = []
        for name in missing:
            questions = dict.fromkeys(case.question for case in run.cases if case.dataset == name)
            texts = run.subjects().get(name) or questions
            ids = [token for text in texts for token in engine.loaded.encoder.text_ids(text)]
            items.append((Tokens((name, "", ""), ids), []))
        for _, rows in engine.runner.map(Task("sigma", measure), items):
            with run.editing() as info:
                for row in rows:
                    info.setdefault("sigma", {}).update(row)
    return {name: run.info.get("sigma", {}).get(name, 0.0) for name in datasets}
