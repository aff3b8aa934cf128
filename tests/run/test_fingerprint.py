"""Which edits change the fingerprint of a script's measuring code."""

import runpy
import sys

import pytest

from knowstream.run.fingerprint import fingerprint

SCRIPT = """
import pandas as pd, dataclasses, functools, numpy as np, torch, users_tools, users_package.inner
from users_tools import imported
LIMITS = {"a": [1, 2], "b": {3}}
TABLE = np.arange(3)
UNUSED = 5
def sum(): return 15  # only an attribute has this name
RANDOM = np.random.RandomState(29)
FRAME = pd.DataFrame({"a": [30, 31]}, index=[0, 0])
CLAMP = torch.nn.Threshold(0, 21)
PROBE = torch.nn.Linear(1, 1, bias=False)
PROBE.weight.data.fill_(22)
class Scale:
    factor = 2
    def apply(self, x): return x * self.factor
apply = Scale().apply
@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    size: int
SETTINGS = Settings(23)
@functools.cache
def helper(x, default=7): return x + LIMITS["a"][0] + TABLE.sum()
bound = functools.partial(helper, default=8)
twice = lambda x: 2 * x
def adder(amount): return lambda x: x + amount
add = adder(24)
def shifted(function):
    @functools.wraps(function)
    def wrapper(x): return function(x) + 25
    return wrapper
@shifted
def decorated(x): return x - 26
@torch.no_grad()
def measure(x):
    from users_late import late
    parts = [apply, helper, bound, twice, add, decorated, late, CLAMP, PROBE, RANDOM, FRAME]
    size = imported() + users_tools.other() + users_package.inner.deep() + SETTINGS.size
    return [part(y) + size for y in x for part in parts]
"""
FILES = {
    "script.py": SCRIPT,
    "users_tools.py": "SIZE = 11\ndef imported(): return SIZE\ndef other(): return 12\nN = 13\n",
    "users_late.py": "def late(x): return 27\ndef unused(): return 14\n",
    "users_package/inner.py": "def deep(): return 28\n",
}
REACHED = ["[1, 2", "{3", "arange(3", "=7", "factor = 2", "=8", "x: 2", "= 11", "n 12"]
REACHED += [str(number) for number in range(21, 31)]
UNREACHED = ["UNUSED = 5", "N = 13", "n 14", "n 15"]


@pytest.mark.parametrize("number", REACHED + UNREACHED)
def test_what_a_fingerprint_reaches(number, tmp_path, monkeypatch):
    """The edit appends a 0 to that number."""
    assert "".join(FILES.values()).count(number) == 1
    codes = []
    for folder, written in ((tmp_path / "a", number), (tmp_path / "b", f"{number}0")):
        (folder / "users_package").mkdir(parents=True)
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(number, written))
        monkeypatch.syspath_prepend(folder)
        codes.append(fingerprint(runpy.run_path(str(folder / "script.py"))["measure"]))
        for name in [name for name in sys.modules if name.startswith("users_")]:
            del sys.modules[name]
    assert (codes[0] != codes[1]) == (number in REACHED)
