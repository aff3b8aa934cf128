"""Made-up run folders in which every claim is true (sign 1), false (-1) or neither (0)."""

import itertools
import json

import numpy as np
import pandas as pd

from knowstream.cases.case import Case
from knowstream.run.folder import REQUIRED, Run
from knowstream.run.migrate import FORMAT

LAYERS = range(8)
ASKED = ("closed_book", "gold", "fake", "hard", "hard_minus", "random")
FACTS = ("closed_book", "gold", "random")
FLOWS = {"kc": [3, 2, 1, 0], "ck": [0, 0, 0, 0], "kq": [0, 3, 1, 0], "ka": [0, 1, 3, 0]}
SALIENCY = {"kc": [0, 0, 0, 0], "ck": [3, 0, 0, 0], "kq": [0, 0, 0, 0], "ka": [0, 0, 0, 3]}
F1 = {("gold", "no_ek"): -1, ("hard_minus", "no_ek"): 1, ("hard_minus", "no_ik"): -1}


def rows(names, conditions, **levels):
    """Every combination, with noise that cancels out between neighbouring questions."""
    levels = {"id": names, "condition": conditions, **levels}
    table = pd.DataFrame(itertools.product(*levels.values()), columns=[*levels]).assign(variant="")
    noise = np.random.RandomState(0).randn(len(names) // 2, 1, len(table) // len(names))
    table["noise"] = 0.5 * np.concatenate([noise, -noise], 1).flatten()
    return table


def by_stage(table, shapes):
    return np.array(
        [shapes[flow][layer // 2] for flow, layer in zip(table.flow, table.layer, strict=True)]
    )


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

    t = rows(asked, ASKED[1:], flow=FLOWS, layer=LAYERS)
    relevance = t.condition.map({"gold": 1, "fake": 1, "hard": 0.5}).fillna(0)
    fake = np.where(t.condition == "fake", {1: 1, -1: 2, 0: 1.25}[sign], 1)
    tokens = np.where(t.condition == "random", 3, 1)  # so that only per key token is it the least
    value = tokens * (fake * (10 + sign * relevance * by_stage(t, FLOWS)) + t.noise)
    tables["attention_flow"] = t.assign(value=value, key_tokens=tokens)

    t = rows(asked, ["gold"], flow=FLOWS, layer=LAYERS, method=["gradient"])
    tables["saliency"] = t.assign(value=10 + sign * by_stage(t, SALIENCY) + t.noise)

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
    windows = t.assign(logp_cut=-2 - for_facts(t, t.condition == "closed_book") + t.noise)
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
    restored = 0.5 + 0.1 * (for_facts(t, t.condition == "closed_book") + t.noise)
    t = t.assign(p_restored=restored, p_corrupt=0.1, p_clean=0.9, noise="3 sigma", samples=10)
    tables["causal_tracing"] = t.assign(seed=1, corrupt_context=False, method="exact")

    t = rows(facts + unknown, FACTS, layer=LAYERS, source=["subject", "key"])
    lowered = (t.condition == "gold") & (t.source == "subject")
    tables["attention_contribution"] = t.assign(value=5 - for_facts(t, lowered) + t.noise)

    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)
    return Run(folder)
