"""A user's own script, whose rows are made from each kind of source that a table can have."""

import json
import runpy

from click.testing import CliRunner

from helpers import OWN_CASES, write_rows

TEXT = """
import json
from pathlib import Path

import knowstream as ks

HERE = Path(__file__).parent


def variants(model, case, experiment):
    last, windows = [len(case.prompt) - 1], [range(1, 2)]
    scale = experiment.scale * experiment.of_case[case.key]
    return [ks.Variant(case, positions=last, answer=case.answer(), windows=windows, scale=scale)]


def trace(model, batch):
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            output = model.output("mlp", layer)
            scales = output.new_tensor([variant.scale for variant in batch.variants])
            output[batch.positions] = FACTOR * scales[:, None] * output[batch.positions]
        logp = nnsight.save(model.score(batch))
    return logp


def rows(case, experiment, measured):
    offset = float((HERE / "offset.txt").read_text())
    change = measured[0].results[0] - measured[0].result
    return [{"value": float(case.text.columns["weight"]) * change + offset}]


@ks.script("mine", "")
def main(step):
    settings = json.loads((HERE / "settings.json").read_text())
    cases = step.cases(("gold",), ("gold",))
    of_case = {case.key: settings["of_case"].get(case.name, 1) for case in cases}
    data = {"scale": settings["scale"], "of_case": of_case}
    experiments = [ks.Experiment("mine", cases, data, arm=settings["arm"])]
    step.measure(experiments, variants, trace, rows, alone=True)
    step.report("mine_summary", "Mine", step.chunks("mine"), "Nats", over="condition")
    step.finish()


if __name__ == "__main__":
    main()
"""
USUAL = {
    "factor": 1,
    "scale": 0.5,
    "of_case": {},
    "arm": "a",
    "offset": 0,
    "weight": 1,
    "topic": "x",
}


class Project:
    """The script with its files. `write` changes them, as their user would."""

    def __init__(self, folder, model, count=3):
        folder.mkdir(exist_ok=True)
        self.folder, self.model, self.count = folder, model, count
        self.script, self.run = folder / "mine.py", folder / "run"
        self.state = dict(USUAL)
        self.write()

    def write(self, **changes):
        state = self.state = self.state | changes
        self.script.write_text(TEXT.replace("FACTOR", str(state["factor"])))
        (self.folder / "settings.json").write_text(json.dumps(state))
        (self.folder / "offset.txt").write_text(str(state["offset"]))
        rows = []
        for number in range(self.count):
            row = {**OWN_CASES[0], "id": f"q{number}", "topic": state["topic"]}
            row["question"] = "Well? " * number + row["question"]
            rows.append(row | {"weight": state["weight"] if number == 1 else 1})
        write_rows(self.folder / "cases.jsonl", rows)

    def arguments(self, *options, run=None):
        given = ["--run", run or self.run, "--model", self.model, "--max-new-tokens", 2]
        return [*map(str, [*given, "--cases", self.folder / "cases.jsonl", *options])]

    def __call__(self, *options, run=None):
        main = runpy.run_path(str(self.script))["main"]
        return CliRunner().invoke(main, self.arguments(*options, run=run), catch_exceptions=False)
