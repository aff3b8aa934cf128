"""Let the checks that were written for float32 judge a run in bfloat16.

bfloat16 keeps two to three digits, and a tiny random model now and then blows one rounding up. A
tolerance that every single number meets would pass almost anything. So the numbers that one line of
a check compares are judged together, by their root-mean-square error.
"""

import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch

import test_reference
from reference import Plain

# The error may be this share of the numbers' size, plus the check's own absolute and relative
# tolerances times these factors. On a CPU the errors are less than half of that.
OF_SIZE, ABSOLUTE, RELATIVE = 0.015, 200, 10
TIE = 0.1  # logits that are closer than this may be ranked either way
SHARE_GAP = 0.05  # between two shares of tokens on which a neuron fires


class AnyOf(str):
    """Equal to each of several texts."""

    def __eq__(self, other):
        return other in self.texts

    __hash__ = str.__hash__


def nearly_greedy(plain, case, longest):
    """The responses that greedy decoding can give if any near tie may go either way."""

    def texts(written):
        if len(written) == longest or plain.tokenizer.eos_token_id in written:
            text = plain.tokenizer.decode(written, skip_special_tokens=True)
            return {text.lstrip().split("\n")[0].split("\r")[0].strip()}
        ids = plain.encode(case)["input_ids"] + written  # A response begins before its lead.
        logits = plain.model(torch.tensor([ids])).logits[0, -1]
        rivals = (logits > logits.max() - TIE).nonzero()[:, 0].tolist()
        return {text for token in rivals for text in texts([*written, token])}

    every = texts([])
    response = AnyOf(" or ".join(every))
    response.texts = every
    return response


class Noted:
    """Stands in for `pytest.approx`. It equals anything, and notes what it was compared with."""

    __array_ufunc__ = None  # or NumPy would compare each entry of an array with it

    def __init__(self, pairs, expected, abs=0.0, rel=0.0):
        self.pairs, self.expected, self.tolerances = pairs, expected, (abs, rel)

    def __eq__(self, measured):
        frame = sys._getframe(1)
        while frame.f_globals is globals():
            frame = frame.f_back
        line = f"{frame.f_globals['__name__']}.py:{frame.f_lineno}"
        quantities = [(measured, self.expected)]
        if isinstance(self.expected, tuple):
            quantities = zip(measured, self.expected, strict=True)
        for index, pair in enumerate(quantities):
            both = np.reshape(np.broadcast_arrays(*pair), (2, -1))
            self.pairs[line, index, *self.tolerances].append(both)
        return True


@contextmanager
def allowing_for_bfloat16():
    pairs = defaultdict(list)

    def note_arrays(measured, expected, atol=0.0, rtol=0.0):
        return Noted(pairs, expected, atol, rtol) == measured

    with (
        mock.patch("pytest.approx", partial(Noted, pairs)),
        mock.patch("numpy.testing.assert_allclose", note_arrays),
        mock.patch.object(Plain, "respond", nearly_greedy),
        mock.patch.multiple(test_reference, TIE=TIE, SHARE_GAP=SHARE_GAP),
    ):
        yield
    for (line, _, absolute, relative), noted in pairs.items():
        measured, expected = np.concatenate(noted, axis=1).astype(float)
        error, size = (np.sqrt(np.mean(numbers**2)) for numbers in (measured - expected, expected))
        allowed = (OF_SIZE + RELATIVE * relative) * size + ABSOLUTE * absolute
        print(f"{line}: an error of {error:.2g}, where {allowed:.2g} is allowed")
        assert error <= allowed, line
