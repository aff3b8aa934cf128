"""How much does the answer need each MLP? At the last token, put its mean output in its place.

python examples/mean_ablation.py --run runs/a
"""

from typing import Any

import nnsight

import knowstream as ks


def outputs(net: Any, case: ks.Tokens) -> list[dict]:
    with net.trace(case.prompt):
        states = nnsight.save([layer.mlp.output[0, -1] for layer in net.model.layers])
    return [{"states": states}]


def ablate(net: Any, case: ks.Tokens, means: Any) -> list[dict]:
    token = case.answer()[0]
    with net.trace(case.prompt):
        usual = net.lm_head.output[0, -1].float().log_softmax(0)[token].save()
    rows = []
    for number, layer in enumerate(net.model.layers):
        with net.trace(case.prompt):
            output = layer.mlp.output
            output[0, -1] = output.new_tensor(means[number])
            ablated = net.lm_head.output[0, -1].float().log_softmax(0)[token].save()
        rows.append({"layer": number, "value": ablated - usual})
    return rows


@ks.script("mean_ablation", __doc__)
def main(step: ks.Step) -> None:
    cases = step.cases(questions=("gold",), subjects=("gold",))
    step.each("mlp_outputs", cases, outputs)
    means = step.array("mlp_outputs", cases, "states").mean(0)  # (layer, d_model)
    step.each("mean_ablation", cases, ablate, {"means": means})
    rows = step.rows("mean_ablation")
    step.report("mean_ablation", "One MLP at its mean", rows, "Change in log p (nats)")
    step.finish()


if __name__ == "__main__":
    main()
