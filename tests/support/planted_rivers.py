"""A made-up run with real prompts and known numbers, for the report's page.

Its 24 questions lie in two data sets, of 10 and of 14. Question n is right with no passage if n is
even, and with its gold passage unless n is 23. Its response to the fake passage follows that
passage, but is right if n % 4 == 0 and is neither if n is 23.
"""

import itertools
import json

import pandas as pd

import planted
from knowstream.cases.case import Case
from knowstream.files.storage import write_csv
from knowstream.results import stats
from knowstream.run.folder import REQUIRED, Run
from knowstream.run.migrate import FORMAT
from knowstream.run.record import CASES, UNPINNED, Source, scope_of
from knowstream.tools.report.columns import FLOWS

HOSTILE = '=1+1 </script><img src="x" onerror="alert(1)"> 5% & a_b | \\x \U0001f600 \']}'
PLACES = [("Paris", "Seine"), ("Cairo", "Nile"), ("Zürich", "Limmat"), ("Vienna", "Danube")]
PLACES += [(f"Town{n}", f"Stream{n}") for n in range(4, 24)]
IDS = [f"{'rivers' if n < 10 else 'more'}/q&{n} #?" for n in range(24)]
LAYERS, MEASURED = 8, [0, 1, 3, 5, 6, 7]  # so layer 3 stands alone between two gaps
KEY_TOKENS = {"gold": 1, "fake": 2, HOSTILE: 1}


def case(n, condition):
    city, river = PLACES[n]
    question, stated = (
        f"Which river flows through {city}?",
        "Volga" if condition == "fake" else river,
    )
    passage = f"\U0001f600 {city} lies on the {stated}." + " It is far from Cairo, says Jørn." * (
        n == 0
    )
    passage += f" {HOSTILE}" * (n == 10)
    response = {
        "closed_book": "Thames" if n % 2 else river,
        "fake": "Volga" if n % 4 else river,
    }.get(condition, river)
    response = "No idea" if n == 23 else response
    made = Case(IDS[n], "rivers" if n < 10 else HOSTILE, condition, question, [river])
    made.response, made.cem = response, float(response == river)
    made.internal_answer = "Thames" if n % 2 else river
    parts = {"context": passage, "key": stated, "query": question}
    if condition == "closed_book":
        made.prompt, parts = f"Okapi\n{question}", {"query": question}
    else:
        made.prompt = f"Okapi\n{passage}\n{question}"
        made.passage, made.planted, made.external_answer = passage, stated, stated
        made.key_source = "response"
    for name, text in parts.items():
        made.spans[name] = [(start := made.prompt.index(text), start + len(text))]
    return made


def every(**levels):
    rows = pd.DataFrame(itertools.product(*levels.values()), columns=[*levels])
    return rows.assign(variant="")


def run(folder):
    folder.mkdir(exist_ok=True)
    info = {"format": FORMAT, "model": "made-up", "layers": LAYERS, "seed": 1, "versions": {}}
    # 08 has stopped early, and 02 wrote a file when the run had no case yet.
    steps = {"logit_lens": {"commands": [{}]}, "attention_flow": {"outputs": {"early.csv": ""}}}
    early = Source(CASES, "", UNPINNED, scope_of({"cases": 0}))
    info["made_from"] = [{"files": ["early.csv"], "sources": [early]}]
    (folder / "run.json").write_text(json.dumps(dict.fromkeys(REQUIRED) | info | {"steps": steps}))
    cases = [case(n, name) for n in range(24) for name in ("closed_book", *KEY_TOKENS)]
    Run(folder).write_cases(cases)

    # Flow per key token is the same under all conditions, and peaks at layer 5.
    flows = every(id=sorted(IDS), condition=KEY_TOKENS, flow=FLOWS, layer=MEASURED)
    per_token = 10 - (flows.layer - 5).abs() + flows.id.map(IDS.index) / 100
    tokens = flows.condition.map(KEY_TOKENS)
    flows = flows.assign(value=per_token * tokens, key_tokens=tokens)
    flows.to_parquet(folder / "attention_flow.parquet")
    flows = flows.assign(total=flows.value, per_key_token=per_token).drop(columns="value")
    rows = stats.long(stats.with_groups(flows, cases, None), ["total", "per_key_token"])
    summary = stats.summarise(rows, ["measure", "flow", "layer"])
    write_csv(folder / "attention_flow_summary.csv", summary)
    traced = summary.query("measure == 'total' and flow == 'ka' and condition == 'gold'")
    traced = traced.drop(columns=["measure", "flow"]).assign(role="last", component="mlp")
    write_csv(folder / "causal_tracing_summary.csv", traced)
    lens = traced.drop(columns="role").assign(measure="logit", target="planted")
    write_csv(folder / "logit_lens_summary.csv", lens)

    # Of two settings under two conditions, one was not measured.
    bars = traced.query("layer == 0").drop(columns=["layer", "role", "component"])
    cells = [("gold", "no_ik"), ("gold", "no_ek"), ("fake", "no_ik")]
    bars = pd.concat(bars.assign(condition=c, setting=setting) for c, setting in cells)
    write_csv(folder / "deactivate_perplexity.csv", bars.assign(measure="internal", neurons="k"))

    # For Cairo under fake, the passage's answer overtakes the remembered one at layer 5.
    targets = ["internal", "external", "planted"]
    lens = every(id=[IDS[1]], condition=["fake"], target=targets, layer=range(LAYERS))
    internal = lens.target == "internal"
    lens.assign(
        component="residual",
        logprob=(lens.layer - 8.0).mask(internal, -3.5),
        logit=0.0,
        token=internal.map({True: 7, False: 9}),
        token_text=internal.map({True: " Th", False: " Vol"}),
        offset=0,
        differ=True,
    ).to_parquet(folder / "logit_lens.parquet")
    planted.lens_reads_from(folder, 2)

    flip = {"id": IDS[3], "condition": "closed_book", "variant": "", "neurons": "kape:1"}
    flip |= {"setting": "no_ik", "response_normal": "Thames", "response": "Rhine"}
    write_csv(folder / "deactivate_flips.csv", pd.DataFrame([flip]))

    # 09 has read the response "No idea" as two sentences, of which the passage helps the second.
    served = {"id": IDS[23], "condition": "gold", "variant": "", "sentence": [0, 1]}
    support = {"start": [0, 3], "end": [2, 7], "verdict": ["neither", "passage"]}
    support |= {"unsupported": [1.0, 0.0], "unsupported_spans": [[[0, 2]], []]}
    pd.DataFrame(served | support).assign(author="<b>a</b>", read_by="made-up").to_parquet(
        folder / "support.parquet"
    )
    ((start, end),) = case(23, "gold").spans["context"]
    source = {"level": "sentence", "source": 0, "start": start, "end": end, "effect": [-1.0, 4.0]}
    pd.DataFrame(served | source).to_parquet(folder / "sources.parquet")
    return Run(folder)
