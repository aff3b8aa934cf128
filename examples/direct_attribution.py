"""What writes the answer? Each attention's and MLP's part of the answer's logit, at the last token.

python examples/direct_attribution.py --run runs/a
"""

from typing import Any

import nnsight

import knowstream as ks


def measure(net: Any, case: ks.Tokens) -> list[dict]:
    token = case.answer()[0]
    with net.trace(case.prompt):
        writes = {}
        for number, layer in enumerate(net.model.layers):
            writes[number, "attention"] = layer.self_attn.output[0][0, -1]
            writes[number, "mlp"] = layer.mlp.output[0, -1]
        stream = net.model.norm.input[0, -1]
        rows = nnsight.save([])
        for (number, component), write in writes.items():
            # The norm divides a vector by its own size. Undo that, and divide by the stream's.
            logit = net.lm_head(net.model.norm(write))[token]
            share = size(net, write) / size(net, stream)
            rows.append({"layer": number, "component": component, "value": logit * share})
    return rows


def size(net: Any, state: Any) -> float:
    return (state.float().square().mean().item() + net.config.rms_norm_eps) ** 0.5


@ks.script("direct_attribution", __doc__)
def main(step: ks.Step) -> None:
    cases = step.cases(questions=("gold", "fake"), subjects=("gold", "fake"))
    step.each("direct_attribution", cases, measure)
    rows = step.rows("direct_attribution")
    step.report("direct_attribution", "Direct effects", rows, "Logit", by=["component"])
    step.finish()


if __name__ == "__main__":
    main()
