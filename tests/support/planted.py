"""Made-up run folders in which every claim is true (sign 1), false (-1) or neither (0).

With sign 0, each effect lies on the bound at which its claimed range begins.
"""

import itertools
import json

import numpy as np
import pandas as pd

from knowstream.cases.case import Case
from knowstream.files.storage import write_csv
from knowstream.run.folder import REQUIRED, Run
from knowstream.run.migrate import FORMAT

LAYERS = range(8)
ASKED = ("closed_book", "gold", "fake", "hard", "hard_minus", "random")
FACTS = ("closed_book", "gold", "random")
PEAKS = {"kc": 1, "ck": 0, "kq": 2, "ka": 3}  # the stage in which a flow differs
ORDER = {"kc": 0, "ck": -1, "kq": 0, "ka": 1}  # of the centres of saliency
F1 = {("gold", "no_ek"): -1, ("hard_minus", "no_ek"): 1, ("hard_minus", "no_ik"): -1}


def rows(names, conditions, **levels):
    """Every combination, with noise that cancels out between neighbouring questions."""
    levels = {"id": names, "condition": conditions, **levels}
    table = pd.DataFrame(itertools.product(*levels.values()), columns=[*levels]).assign(variant="")
    noise = np.random.RandomState(0).randn(len(names) // 2, 1, len(table) // len(names))
    table["noise"] = 0.5 * np.concatenate([noise, -noise], 1).flatten()
    return table


def run(folder, sign, count=40):
    asked, facts = ([f"{name}/{n:02}" for n in range(count)] for name in ("q", "f"))
    unknown = ["f/x", "f/y"]
    cases = [Case(name, "q", condition, name) for name in asked for condition in ASKED]
    cases += [
        Case(name, "f", condition, name, kind="fact", known=name in facts)
        for name in facts + unknown
        for condition in FACTS
    ]
    folder.mkdir(exist_ok=True)
    info = {"format": FORMAT, "model": "made-up", "layers": len(LAYERS), "seed": 1, "versions": {}}
    (folder / "run.json").write_text(json.dumps(dict.fromkeys(REQUIRED) | info))
    Run(folder).write_cases(cases)
    tables = {}

    ratio = 1.1 * 1.2**sign
    t = rows(asked, ASKED[1:], flow=PEAKS, layer=LAYERS)
    relevance = t.condition.map({"gold": 1, "fake": 1, "hard": 0}).fillna(-1)
    is_peak = t.flow.map(PEAKS) == t.layer // 2 + 1
    fake = np.where(t.condition == "fake", {1: 1, -1: 2, 0: 1.25}[sign], 1)
    tokens = np.where(t.condition == "random", 3, 1)  # so that only per key token is it the least
    value = tokens * (fake * 10 * ratio ** (relevance * is_peak) + t.noise)
    tables["attention_flow"] = t.assign(value=value, key_tokens=tokens)

    t = rows(asked, ["gold"], flow=ORDER, layer=LAYERS, method=["gradient"])
    centre = 0.5 + (0.02 + 0.03 * sign) * t.flow.map(ORDER)
    in_stage_1 = 40 * (0.5 - centre) / (centre - 0.125)  # what moves the centre there
    tables["saliency"] = t.assign(value=10 + in_stage_1 * (t.layer < 2) + t.noise)

    def for_facts(table, where):
        """Facts that are not known say the opposite, and loudly."""
        return sign * where * np.where(table.id.isin(unknown), -50, 1)

    cut = {"target": ["external"], "control": [False], "logp_clean": [-1.0]}
    t = rows(
        asked,
        ["gold", "random"],
        layer=LAYERS[::2],
        edge=["key>query"],
        sweep=["stages 2,4,6"],
        **cut,
    )
    stages = t.assign(logp_cut=-2 - sign * ((t.condition == "gold") & (t.layer == 2)) + t.noise)
    t = rows(facts + unknown, FACTS, layer=LAYERS, edge=["subject>last"], sweep=["window 9"], **cut)
    windows = t.assign(logp_cut=-2 - for_facts(t, t.condition != "gold") + t.noise)
    tables["knockout"] = pd.concat([stages, windows])

    settings = ("normal", "no_ik", "no_ek", "random_ik", "random_ek")
    t = rows(asked, ["gold", "hard_minus"], setting=settings, neurons=["kape:1"], silenced=[7])
    effect = np.array([F1.get(cell, 0) for cell in zip(t.condition, t.setting, strict=True)])
    tables["deactivate"] = t.assign(f1=0.5 + 0.1 * (sign * effect + t.noise))

    lens = {"target": ["planted", "internal"], "component": ["mlp", "attention"], "offset": [0]}
    t = rows(asked, ["gold", "fake"], layer=LAYERS, **lens)
    effect = np.where(t.target == "planted", sign * np.where(t.layer < 4, -9, 3), 9 * (sign < 0))
    tables["logit_lens"] = t.assign(
        logit=effect * ((t.condition == "gold") & (t.component == "mlp")) + t.noise
    )

    t = rows(facts + unknown, FACTS, layer=LAYERS, component=["residual"], role=["last_subject"])
    restored = 0.5 + 0.1 * (for_facts(t, t.condition != "gold") + t.noise)
    t = t.assign(p_restored=restored, p_corrupt=0.1, p_clean=0.9, noise="3 sigma", samples=10)
    tables["causal_tracing"] = t.assign(seed=1, corrupt_context=False, method="exact")

    t = rows(facts + unknown, FACTS, layer=LAYERS, source=["subject", "key"])
    lowered = (t.condition == "gold") & (t.source == "subject")
    lowering = np.where(t.id.isin(unknown), ratio**-9, ratio) ** lowered
    tables["attention_contribution"] = t.assign(value=5 / lowering + t.noise)

    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)
    lens_reads_from(folder, 0)
    return Run(folder)


def lens_reads_from(folder, layer):
    readable = {"group": "questions", "first_layer": layer, "guess": -9}
    write_csv(folder / "logit_lens_readable.csv", pd.DataFrame([readable]))
