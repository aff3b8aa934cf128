"""The commands that made `fixtures/runs-89b75f4.zip`, with every measurement of that release."""

SAMPLE = "build_passages --dataset sample --max-new-tokens 3 --ner none"
TRACED = "causal_tracing --samples 2 --limit 1 --kind fact"
COMMANDS = {
    "sample": [
        f"{SAMPLE} --limit 5",
        "attention_flow --per-head",
        "saliency --per-head",
        "saliency --method ablation --per-head --limit 1",
        "saliency --method gradient_summed",
        "knockout",
        "knockout --edge context>last --window 3 --target internal --limit 2",
        "knockout --per-head",
        "knockout --per-head --rank-by flow --top-heads 2",
        TRACED,
        f"{TRACED} --corrupt-context --noise-std 0.5 --roles last_subject",
        f"{TRACED} --method attribution",
        "kape --lowest 0.2",
        "deactivate",
        "logit_lens",
    ],
    "passages": [f"{SAMPLE} --limit 3 --passages 3", "attention_flow", "knockout"],
    "dial": [
        "kape --select effect --lowest 0.1 --cases {facts} --max-new-tokens 3",
        "deactivate --neurons {run}/effect.parquet --scale 0,3 --size 4 --max-f1-drop 100",
    ],
}


def commands(name, run, model, facts):
    """Each command of one run, as a step's name and its arguments."""
    for command in COMMANDS[name]:
        step, *options = (word.format(run=run, facts=facts) for word in command.split())
        yield step, [*options, "--run", str(run), "--model", str(model)]
