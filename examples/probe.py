"""From which layer on can a linear probe tell a false passage from a true one, at the last token?

The probe is the difference of the two conditions' mean states. It is fitted on half of the
questions, and tested on the others.

python examples/probe.py --run runs/a
"""

from typing import Any

import nnsight

import knowstream as ks


def read(net: Any, case: ks.Tokens) -> list[dict]:
    with net.trace(case.prompt):
        states = nnsight.save([layer.output[0, -1] for layer in net.model.layers])
    return [{"states": states}]


def probe(net: Any, case: ks.Tokens, gold: Any, fake: Any) -> list[dict]:
    rows = []
    for layer, state in enumerate(read(net, case)[0]["states"]):
        from_middle = state.float().cpu().numpy() - (gold[layer] + fake[layer]) / 2
        says_fake = from_middle @ (fake[layer] - gold[layer]) > 0
        rows.append({"layer": layer, "value": float(says_fake)})
    return rows


@ks.script("probe", __doc__)
def main(step: ks.Step) -> None:
    cases = step.cases(questions=("gold", "fake"), subjects=("gold", "fake"))
    fitting = [case for case in cases if ks.half_of(case.question) == 0]
    testing = [case for case in cases if ks.half_of(case.question) == 1]
    step.each("states", fitting, read)
    gold = step.array("states", fitting, "states", condition="gold").mean(0)  # (layer, d_model)
    fake = step.array("states", fitting, "states", condition="fake").mean(0)
    step.each("probe", testing, probe, {"gold": gold, "fake": fake})
    step.report("probe", "A probe on unseen questions", step.rows("probe"), "Share called false")
    step.finish()


if __name__ == "__main__":
    main()
