import functools
import gc
import os
import runpy
import shutil
import subprocess
import sys
from itertools import count
from unittest import mock

# The ordinary tests run on the CPU, and so in float32, as do the processes that they start. CUDA
# reads this setting only once, so it comes before the imports. test_gpu.py explains the exception.
if os.environ.get("KNOWSTREAM_TEST_GPU") != "real":
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

import pytest
import torch
import transformers
from click.testing import CliRunner

import tiny
import uncompared
from helpers import OWN_CASES, ROOT, environment, succeed, without_figures, write_rows
from knowstream.model import comparison, jobs, measure
from knowstream.shipped import FURTHER_SCRIPTS, SCRIPTS

torch.set_num_threads(1)  # a tiny model gains nothing from more
os.environ["OMP_NUM_THREADS"] = "1"  # nor in the processes that tests start
transformers.logging.disable_progress_bar()
torch.backends.mps.is_available = functools.cache(lambda: False)  # torch reads its `__wrapped__`
gc.freeze()  # the garbage collector need not search the imported libraries again and again


@pytest.fixture(scope="session", autouse=True)
def indexes(tmp_path_factory):
    """No test leaves an index in the user's cache."""
    os.environ["KNOWSTREAM_INDEX"] = str(tmp_path_factory.mktemp("indexes"))


@pytest.fixture(scope="session", autouse=True)
def fast_way_only():
    """The slow way would hide a fault of the fast one, so a test fails if it comes to that. Most
    tests hold the results to a reference of their own, and are spared the comparisons too. Those
    on a GPU are not, since its rounding is what the comparisons have to allow for."""
    compare = comparison.compare if os.environ.get("KNOWSTREAM_TEST_GPU") else uncompared.compare
    tell = jobs.Runner.tell_of_slow_way
    with (
        mock.patch.object(measure, "compare", compare),
        mock.patch.object(jobs.Runner, "tell_of_slow_way", uncompared.fail),
    ):
        yield tell


@pytest.fixture
def comparing(monkeypatch):
    """Compare the fast way with the slow way, as users' commands do."""
    monkeypatch.setattr(measure, "compare", comparison.compare)


@pytest.fixture
def either_way(comparing, fast_way_only, monkeypatch):
    """The same, and a trace may go on the slow way."""
    monkeypatch.setattr(jobs.Runner, "tell_of_slow_way", fast_way_only)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("llama-2")


@pytest.fixture
def no_figures():
    with without_figures():
        yield


@pytest.fixture(scope="session")
def own_cases(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("input") / "mine.jsonl", OWN_CASES)


@pytest.fixture(scope="session")
def built(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("built")
    options = ("--dataset", "sample", "--limit", 4, "--max-new-tokens", 4)
    succeed("build-passages", "--run", folder, "--model", model, *options)
    return folder


@pytest.fixture
def run(built, tmp_path):
    """A run folder of four questions and four facts, as step 01 leaves it."""
    return shutil.copytree(built, tmp_path / "run")


@pytest.fixture
def edited(tmp_path):
    """Copies a script with some replacements. Calling the copy runs it."""
    numbers = count()

    def copy(name, *replacements):
        text = (ROOT / (SCRIPTS | FURTHER_SCRIPTS)[name]).read_text()
        for old, new in replacements:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (file := tmp_path / f"copy_{next(numbers)}.py").write_text(text)
        main = runpy.run_path(str(file))["main"]
        return lambda *given: CliRunner().invoke(main, [*map(str, given)], catch_exceptions=False)

    return copy


@pytest.fixture(scope="session")
def installed_wheel(tmp_path_factory):
    """Runs the `knowstream` command of a built wheel, in an environment without the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    python = environment(folder / "env", *folder.glob("*.whl"))

    def run(*arguments):
        command = [folder / "env/bin/knowstream", *map(str, arguments)]
        subprocess.run(command, cwd=folder, check=True)

    run.python = python
    return run


@pytest.fixture
def trusted(monkeypatch):
    """For what does not depend on the sandbox, in which every job takes seconds to start."""
    monkeypatch.setenv("NDIF_API_KEY", os.environ["KNOWSTREAM_TEST_TRUSTED_KEY"])
