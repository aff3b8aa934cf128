"""Which attention layers carry a false passage's answer straight to the logits?

One attention gets its output from the gold twin. Later layers do not see the change, so only the
path to the final norm is patched.

python examples/path_patching.py --run runs/a
"""

from typing import Any

import nnsight

import knowstream as ks


def measure(net: Any, case: ks.Tokens) -> list[dict]:
    planted, true = case.answer("planted")[0], case.answer("rival")[0]
    if planted == true:
        raise ks.Skip("both answers begin with the same token")
    with net.trace(case.twin("gold").prompt):
        gold = nnsight.save([layer.self_attn.output[0][0, -1] for layer in net.model.layers])
    with net.trace(case.prompt):
        usual = net.lm_head.output[0, -1].float().save()
    rows = []
    for number, layer in enumerate(net.model.layers):
        with net.trace(case.prompt):
            change = gold[number] - layer.self_attn.output[0][0, -1]
            stream = net.model.norm.input
            stream[0, -1] += change.to(stream.device)
            moved = (net.lm_head.output[0, -1].float() - usual).save()
        rows.append({"layer": number, "value": moved[true] - moved[planted]})
    return rows


@ks.script("path_patching", __doc__)
def main(step: ks.Step) -> None:
    cases = step.cases(questions=("fake",), subjects=("fake",))
    step.each("path_patching", cases, measure)
    rows = step.rows("path_patching")
    step.report(
        "path_patching", "One direct path from gold", rows, "Gain of the true answer (logits)"
    )
    step.finish()


if __name__ == "__main__":
    main()
