"""Put a whole new run in the place of an old one.

--overwrite builds new cases and their results in a folder under `.state/next/`. One rename commits
to them. The moves that follow can be repeated, so whoever opens the folder next completes them.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from knowstream.run.folder import Run

COMMITTED = "incoming"


def replace_run(run: Run, staged: Path) -> None:
    with run.locked():
        staged.rename(run.state / COMMITTED)
        complete_replacement(run)


def complete_replacement(run: Run) -> None:
    """The caller holds the run's lock."""
    incoming = run.state / COMMITTED
    if (incoming / "run.json").exists():
        if not (incoming / ".cleared").exists():
            run.info = run.read_info()
            run.discard_results()
            for name in ("parts", "next"):
                shutil.rmtree(run.state / name, ignore_errors=True)
            (incoming / ".cleared").touch()
        files = [f for f in incoming.rglob("*") if f.is_file() and f.name != ".cleared"]
        for file in sorted(files, key=lambda file: file == incoming / "run.json"):
            if file.suffix not in (".lock", ".part"):
                place = run.path / file.relative_to(incoming)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
    shutil.rmtree(incoming, ignore_errors=True)
    run.info = run.read_info()
    vars(run).pop("cases", None)
