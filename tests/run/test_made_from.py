"""Rows are used only while their code, data, files, columns and model are the same."""

import functools
import json
import runpy
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from nnsight.modeling.transformers import TransformersModel
from safetensors.torch import save_file
from transformers.models.llama import modeling_llama

import knowstream as ks
import tiny
from helpers import ROOT, contents, info_of, quick_only, refused, succeed, table
from knowstream.model.identity import identify
from knowstream.run.fingerprint import fingerprint
from knowstream.tools.in_memory import identity_in_memory
from own_script import Project
from released_runs import counting_passes

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model)


def values(run, name="mine"):
    return table(run, name).set_index("id").value.to_dict()


def fresh_values(project):
    shutil.rmtree(project.folder / "fresh", ignore_errors=True)
    project(run=project.folder / "fresh")
    return pytest.approx(values(project.folder / "fresh"), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"scale": 2}, "`scale` has changed"),
        ({"of_case": {"q1": 3}}, "`of_case` has changed"),
        ({"weight": 5}, "the column `weight`"),
        ({"offset": 1}, "offset.txt"),
        ({"factor": 2}, "other code"),
    ],
)
def test_a_changed_source_stops_and_both_ways_on_work(project, change, named):
    project()
    old = values(project.run)
    project.write(**change)
    for options in [(), ("--redraw",), ("--limit", 3)]:
        stopped = project(*options)
        assert stopped.exit_code == 1 and named in stopped.stderr
    new = fresh_values(project)
    assert project("--as", "new").exit_code == 0
    assert values(project.run, "mine-new") == new != old == values(project.run)
    assert project("--overwrite").exit_code == 0 and values(project.run) == new
    assert "measured already" in project().stdout


def test_what_was_not_read_may_change_and_data_may_grow_with_the_limit(project):
    project("--limit", 1)
    project.write(topic="another")
    project()
    with counting_passes() as counts:
        assert "measured already" in project("--limit", 1).stdout
    assert counts["passes"] == 0 and values(project.run) == fresh_values(project)


def test_overwriting_with_a_limit_leaves_no_row_of_the_old_data(project):
    project()
    old = table(project.run, "mine")
    project.write(scale=2)
    assert ".state/replaced" in project("--overwrite", "--limit", 1).stderr
    assert len(table(project.run, "mine")) == 1
    (kept,) = project.run.glob(".state/replaced/mine-*.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(kept), old)


def test_a_table_that_pandas_has_saved_keeps_its_record(project):
    project()
    table(project.run, "mine").to_parquet(project.run / "mine.parquet")
    project.write(scale=2)
    assert "other data" in project().stderr


def test_a_file_that_a_library_reads_by_itself_counts_too(project):
    weights = project.folder / "offset.safetensors"
    reading = f'__import__("safetensors.torch").torch.load_file("{weights}")["offset"]'
    text = project.script.read_text().replace('(HERE / "offset.txt").read_text()', reading)
    project.script.write_text(text)
    save_file({"offset": torch.tensor(1.0)}, weights)
    assert project().exit_code == 0
    save_file({"offset": torch.tensor(2.0)}, weights)
    assert "offset.safetensors" in project().stderr


def test_a_column_that_becomes_data_is_another_experiment(project):
    text = project.script.read_text()
    project.script.write_text(text.replace('arm=settings["arm"]', 'arm="a", scale=2'))
    project()
    project.script.write_text(text)
    assert "`columns` has changed" in project().stderr


def test_a_column_by_which_main_chooses_cases_counts_as_read(project):
    chosen = '[case for case in cases if case.columns["topic"] == "x"], data'
    text = project.script.read_text().replace("cases, data", chosen)
    project.script.write_text(text)
    project()
    project.write(topic="y")
    project.script.write_text(text.replace('== "x"', '!= "z"'))
    assert "the column `topic`" in project().stderr


@pytest.mark.parametrize(
    "change",
    ["cases = [replace(c, target=WORD) for c in cases]", "for c in cases: c.target = WORD"],
    ids=["copies", "in place"],
)
def test_cases_that_main_has_changed_count_as_data(project, change):
    text = "from dataclasses import replace" + project.script.read_text()

    def measured(word, *options):
        line = f"    {change.replace('WORD', repr(word))}\n    of_case ="
        project.script.write_text(text.replace("    of_case =", line))
        return project(*options)

    measured("Oslo", "--limit", 1)
    assert measured("Oslo").exit_code == 0 and len(ks.Results(project.run).table("mine")) == 3
    assert "list of cases has changed" in measured("Lima").stderr
    project.write()
    assert "list of cases has changed" in project().stderr


def test_a_file_from_which_01_chooses_passages_counts(edited, model, tmp_path):
    file = tmp_path / "passage.txt"
    mine = f"def mine(candidates):\n    return ks.Context(Path('{file}').read_text())\n"
    copy = edited("build_passages", ("CONDITIONS = [gold,", f"{mine}CONDITIONS = [mine, gold,"))
    start = ("--run", tmp_path / "run", "--model", model, "--dataset", "sample", "--limit", 1)
    start += ("--ner", "none", "--max-new-tokens", 2)
    file.write_text("Oslo is cold.")
    assert copy(*start).exit_code == 0 and "measured already" in copy(*start).stdout
    file.write_text("Lima is warm.")
    assert "another " + str(file) in copy(*start).stderr
    assert copy(*start, "--overwrite").exit_code == 0
    assert "Lima is warm." in (tmp_path / "run/cases.jsonl").read_text()


def test_a_script_cannot_replace_its_own_rows(project):
    again = """    other = ks.Experiment("mine", cases[1:], data | {"scale": 9}, arm="a")
    step.measure([other], variants, trace, rows, alone=True)
    step.report("""
    project.script.write_text(project.script.read_text().replace("    step.report(", again))
    assert "apart by a column" in project("--overwrite").stderr
    assert len(table(project.run, "mine")) == 3


def rewritten(project, old, new, before=""):
    text = project.script.read_text()
    assert old in text
    project.script.write_text(before + text.replace(old, new))


def summary_n(project):
    return pd.read_csv(project.run / "mine_summary.csv").n.item()


def test_cases_that_main_no_longer_takes_are_in_no_mean(project):
    project()
    rewritten(project, "    of_case =", "    cases = cases[1:]\n    of_case =")
    assert "no longer takes" in project().stderr and summary_n(project) == 2
    assert len(ks.Results(project.run).table("mine")) == 2 < len(table(project.run, "mine"))
    project.write()
    assert "measured already" in project().stdout and summary_n(project) == 3
    assert project("--limit", 1).exit_code == 0 and summary_n(project) == 3
    rewritten(project, "    of_case =", "    cases = cases[1:]\n    of_case =")
    project("--overwrite")
    assert len(table(project.run, "mine")) == summary_n(project) == 2


OFFSET = 'float((HERE / "offset.txt").read_text())'


def test_a_file_behind_a_cache_counts_although_main_has_read_it_first(project):
    rewritten(project, OFFSET, "load()")
    rewritten(project, "def variants", f"@cache\ndef load(): return {OFFSET}\ndef variants")
    rewritten(project, "    cases =", "    load()\n    cases =", "from functools import cache")
    main = runpy.run_path(str(project.script))["main"]
    for offset, options, code in ((0, (), 0), (1, (), 1), (1, ("--overwrite",), 0), (2, (), 1)):
        (project.folder / "offset.txt").write_text(str(offset))
        assert CliRunner().invoke(main, project.arguments(*options)).exit_code == code
    project.write(offset=1)
    assert values(project.run) == fresh_values(project)


READS = {
    "memmap": 'float(np.memmap(HERE / "n.bin", "uint8")[0])',
    "built name": 'float(load_file(HERE / f"{experiment.arm}.safetensors")["n"])',
    "listing": 'len(list((HERE / "folder").glob("*")))',
    "environment": 'float(os.environ["MY_OFFSET"])',
}


@pytest.mark.parametrize("way", READS)
def test_other_ways_to_read_count_too(project, way, monkeypatch):
    imports = "import os, numpy as np\nfrom safetensors.torch import load_file"
    rewritten(project, OFFSET, READS[way], imports)
    (project.folder / "folder").mkdir()
    for number, code in ((1, 0), (1, 0), (2, 1)):
        (project.folder / "n.bin").write_bytes(bytes([number]))
        save_file({"n": torch.tensor(number)}, project.folder / "a.safetensors")
        (project.folder / f"folder/{number}").touch()
        monkeypatch.setenv("MY_OFFSET", str(number))
        assert project().exit_code == code


def test_what_a_library_opens_for_itself_does_not_count(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    rewritten(project, OFFSET, 'len(version("torch"))', "from importlib.metadata import version")
    project()
    (project.folder / "notes.txt").touch()
    assert "measured already" in project().stdout


def test_a_file_counts_only_for_the_experiments_that_were_measured_with_it(project):
    for arm, offset in (("a", 1), ("b", 2), ("b", 3)):
        project.write(arm=arm)
        rewritten(project, '"offset.txt"', 'f"{experiment.arm}.txt"')
        (project.folder / f"{arm}.txt").write_text(str(offset))
        assert project("--overwrite").exit_code == 0
    assert {*table(project.run, "mine").arm} == {"a", "b"}
    (project.folder / "a.txt").write_text("9")
    assert "a.txt, which has changed" in project().stderr
    assert {*pd.read_csv(project.run / "mine_summary.csv").arm} == {"b"}


def test_data_that_a_command_cannot_check_is_named(project):
    project()
    project.write(arm="b", scale=3)
    assert '{"arm": "a"}, whose data came from another version' in project().stderr


def test_an_object_that_data_holds_twice_is_told_from_another():
    first, second = torch.zeros(2), torch.ones(2)
    assert fingerprint([first, second, first]) != fingerprint([first, second, second])


def test_a_mistake_that_has_measured_nothing_does_not_stop_its_correction(project):
    project.write(factor="no_such_name")
    with pytest.raises(NameError):
        project()
    project.write(factor=1)
    assert project().exit_code == 0 and len(table(project.run, "mine")) == 3


@pytest.mark.slow
def test_an_edit_between_two_runs_in_ipython(project):
    start = f"%run {project.script} {' '.join(project.arguments())}"
    edit = f"p = Path('{project.script}'); p.write_text(p.read_text().replace('= 1 *', '= 2 *'))"
    lines = ["from pathlib import Path", start, edit, f"{start} --as raw"]
    subprocess.run([sys.executable, "-m", "IPython", "-c", "\n".join(lines)], check=True)
    project.write(factor=2)
    assert values(project.run, "mine-raw") == fresh_values(project) != values(project.run)


@pytest.mark.parametrize("edit", [("1", "22"), ("+ ", "* 3 + ")], ids=["constant", "function"])
def test_a_module_that_was_edited_and_not_reloaded_is_refused(project, monkeypatch, edit):
    helper = project.folder / "my_helper.py"
    helper.write_text("K = 1\ndef factor():\n    return K + K\n")
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.delitem(sys.modules, "my_helper", raising=False)
    project.write(factor="my_helper.factor()")
    project.script.write_text("import my_helper" + project.script.read_text())
    assert project().exit_code == 0
    helper.write_text(helper.read_text().replace(*edit))
    assert "has changed since Python loaded it" in project("--as", "new").stderr
    del sys.modules["my_helper"]
    assert "other code" in project().stderr


def test_an_edit_after_loading_changes_neither_the_rows_nor_their_record(project):
    main = runpy.run_path(str(project.script))["main"]
    project.write(factor=2)
    assert CliRunner().invoke(main, project.arguments()).exit_code == 0
    assert "other code" in project().stderr
    project.write(factor=1)
    assert "measured already" in project().stdout and values(project.run) == fresh_values(project)


def test_an_attribute_named_trace_does_not_reach_the_function_trace(project):
    text = project.script.read_text().replace("def trace(", "def read_trace(")
    text = text.replace("variants, trace,", "variants, read_trace,")
    project.script.write_text(text.replace("HERE =", "def trace(): return 1\nHERE ="))
    project()
    project.script.write_text(text.replace("HERE =", "def trace(): return 2\nHERE ="))
    assert "measured already" in project().stdout


def test_rows_of_the_old_effect_do_not_decide_the_support(run, edited, tmp_path):
    start = ("--limit", 2, "--conditions", "gold", "--run")
    fresh = shutil.copytree(run, tmp_path / "fresh")
    succeed("sources", *start, run, "--remove", 2)
    copy = edited(
        "sources", ("whole - without", "100 + whole - without"), ("RAISED = 3.0", "RAISED = -99")
    )
    assert (
        "sources_removed.parquet was measured by other code"
        in copy(*start, run, "--overwrite").stderr
    )
    copy(*start, fresh)
    assert table(run, "support").effect.min() > 50
    pd.testing.assert_frame_equal(table(run, "support"), table(fresh, "support"))
    assert "--overwrite" in copy(*start, run, "--remove", 2).stderr


def test_the_best_sources_of_further_cases_are_no_change(run):
    for limit in (1, 2, 1):
        succeed("sources", "--run", run, "--conditions", "gold", "--remove", 1, "--limit", limit)
    assert table(run, "sources_removed").id.nunique() == 2


# The model


def zero_a_neuron(net):
    with torch.no_grad():
        net._module.model.layers[1].mlp.down_proj.weight[:, 3] = 0


def add_an_nnsight_edit(net):
    with net.edit(inplace=True):
        net.model.layers[0].mlp.output[:] = 0


CHANGES = {
    "weights": zero_a_neuron,
    "hook": lambda net: net._module.model.norm.register_forward_hook(lambda m, i, out: 2 * out),
    "scale": lambda net: setattr(net._module.model.layers[0].self_attn, "scaling", 9.0),
    "buffer": lambda net: net._module.model.rotary_emb.inv_freq.mul_(2),
    "config": lambda net: setattr(net._module.config, "max_position_embeddings", 999),
    "tokenizer": lambda net: net.tokenizer.add_tokens(["Cairo"]),
    "edit": add_an_nnsight_edit,
}


LOADABLE = [name for name in tiny.DENSE if name != "mistral-3"]  # nnsight cannot load that alone


def loaded(model):
    return TransformersModel(str(model), task="text-generation", dispatch=True)


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_was_changed_in_memory_gets_no_old_rows(model, run, change):
    net = loaded(model)
    rows = ks.analyse("logit_lens", net, run=run, limit=1)
    assert ks.analyse("logit_lens", net, run=run, limit=1).equals(rows)
    CHANGES[change](net)
    with pytest.raises(ks.UserError, match="has changed since"):
        ks.analyse("logit_lens", net, run=run, limit=1)


def test_a_patched_library_is_another_model(model, run, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    halved = functools.wraps(forward)(lambda self, states: forward(self, states) / 2)
    for patch in (
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k)),
        (modeling_llama.LlamaMLP, "forward", halved),
    ):
        with monkeypatch.context() as patched, pytest.raises(ks.UserError, match="has changed"):
            patched.setattr(*patch)
            ks.analyse("logit_lens", loaded(model), run=run, limit=1)


def test_a_tensor_that_a_hook_reads_is_part_of_the_model(model, own_cases, tmp_path):
    net = loaded(model)
    mlp = net._module.model.layers[0].mlp
    mlp.mask = torch.ones(1)
    mlp.register_forward_hook(lambda module, _, output: output * module.mask)
    ks.analyse("logit_lens", net, own_cases, tmp_path, max_new_tokens=2)
    mlp.mask.zero_()
    with pytest.raises(ks.UserError, match="has changed"):
        ks.analyse("logit_lens", net, run=tmp_path)


@pytest.mark.parametrize("family", quick_only(["gemma-3"], LOADABLE, ["gemma-3", "gpt-2"]))
def test_an_unchanged_model_in_memory_is_its_checkpoint(model_of, family):
    folder = model_of(family)
    assert identity_in_memory(loaded(folder), str(folder), False) == identify(str(folder), None)


def gates_file(run, folder):
    gates = [[0.0] * info_of(run)["heads"]] * info_of(run)["layers"]
    fields = {name: info_of(run)[name] for name in ("model", "commit", "model_hash")}
    dial = {"format": 2, "gates": {"memory": gates, "passage": gates}, **fields}
    (folder / "dial.json").write_text(json.dumps(dial))
    return folder / "dial.json"


def test_each_strength_of_a_dial_is_a_model_of_its_own(model, run, own_cases, tmp_path):
    net, file = loaded(model), gates_file(run, tmp_path)
    given = {"cases": own_cases, "run": tmp_path / "turned", "max_new_tokens": 2}
    plain = ks.analyse("logit_lens", net, run=run, limit=1)
    for _ in range(2):
        with ks.dial_applied(net._module, file, strength=0.5):
            with pytest.raises(ks.UserError, match="has changed since"):
                ks.analyse("logit_lens", net, run=run, limit=1)
            ks.analyse("logit_lens", net, **given)
    with ks.dial_applied(net._module, file, strength=1), pytest.raises(ks.UserError):
        ks.analyse("logit_lens", net, **given)
    assert "has changed" in refused("logit-lens", "--run", tmp_path / "turned", "--model", model)
    assert ks.analyse("logit_lens", net, run=run, limit=1).equals(plain)


def test_a_dial_is_for_its_models_files_wherever_they_lie(model, run, tmp_path):
    file, moved = gates_file(run, tmp_path), shutil.copytree(model, tmp_path / "moved")
    with ks.dial_applied(loaded(moved)._module, file, strength=1):
        pass
    other = loaded(moved)
    zero_a_neuron(other)
    other._module.save_pretrained(moved)
    module = loaded(moved)._module
    with pytest.raises(ks.UserError, match="any_model"), ks.dial_applied(module, file, strength=1):
        pass
    with ks.dial_applied(module, file, strength=1, any_model=True):
        assert module.model.layers[0].self_attn.o_proj._forward_pre_hooks


def test_a_moved_model_keeps_its_run(model, model_of, own_cases, tmp_path):
    folder, run = shutil.copytree(model, tmp_path / "model"), tmp_path / "run"
    start = ("logit-lens", "--run", run)
    succeed(*start, "--model", folder, "--cases", own_cases, "--max-new-tokens", 2)
    succeed(*start, "--untrained")
    moved = folder.rename(tmp_path / "elsewhere")
    assert "measured already" in succeed(*start)
    assert "another model" in refused(*start, "--model", model_of("phi-2"))
    assert "new place" in refused("saliency", "--run", run)
    assert "measured already" in succeed(*start, "--model", moved, "--cases", own_cases)
    succeed("saliency", "--run", run)
    succeed("saliency", "--run", run, "--untrained")


@pytest.fixture
def hub(tmp_path, monkeypatch, model):
    """Gives a model on the Hub a new commit, in a cache that is used offline."""
    repo = tmp_path / "hub/models--someone--tiny"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def commit(digit):
        folder = shutil.copytree(model, repo / "snapshots" / (digit * 40))
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(folder.name)
        return folder

    return commit


@pytest.mark.parametrize("knows_hash", [True, False], ids=["today's run", "an older run"])
def test_a_new_commit_counts_only_if_its_files_differ(hub, model, own_cases, tmp_path, knows_hash):
    run = tmp_path / "run"
    hub("1")
    succeed("logit-lens", "--run", run, "--model", "someone/tiny", "--cases", own_cases)
    assert info_of(run)["model_hash"] == identify(str(model), None).model_hash
    if not knows_hash:
        info = {name: value for name, value in info_of(run).items() if "hash" not in name}
        (run / "run.json").write_text(json.dumps(info))
    (hub("2") / "README.md").write_text("A new card.")
    succeed("saliency", "--run", run, "--revision", "main")
    config = hub("3") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    assert "another revision" in refused("knockout", "--run", run, "--revision", "main")
    succeed("attention-flow", "--run", run)  # with its own commit
    shutil.rmtree(config.parents[1] / ("1" * 40))
    assert "has changed" in refused("knockout", "--run", run)
    succeed("knockout", "--run", run, "--revision", "2" * 40)


# Earlier releases


def old_run(tmp_path, name, **changes):
    folder = tmp_path / "old"
    fixture = next((ROOT / "tests/fixtures").glob(f"{name}*"))
    (shutil.copytree if fixture.is_dir() else shutil.unpack_archive)(fixture, folder)
    model = str((ROOT / "tests/fixtures/model").resolve())
    (folder / "run.json").write_text(json.dumps(info_of(folder) | {"model": model} | changes))
    return folder


def test_rounded_rows_stay_readable_and_get_no_new_neighbours(tmp_path):
    run = old_run(tmp_path, "format-2", precision="bfloat16")
    old = table(run, "logit_lens")
    more = ("--dataset", "sample", "--limit", 4, "--max-new-tokens", 3, "--ner", "none")
    assert "measured already" in succeed("logit-lens", "--run", run)
    succeed("build-passages", "--run", run, *more)
    assert "rounded to 16 bits" in refused("logit-lens", "--run", run)
    assert ks.Results(run).table("logit_lens").equals(old)
    succeed("attention-flow", "--run", run)  # which scores no logit
    succeed("logit-lens", "--run", run, "--overwrite", "--limit", 2)
    succeed("logit-lens", "--run", run)
    assert {*table(run, "logit_lens").precision} == {"bfloat16"} != {*old.precision}


def test_rows_that_3520f13_measured_in_16_bits_take_new_neighbours(tmp_path):
    run = old_run(tmp_path, "format-3", precision="bfloat16")
    succeed("knockout", "--run", run, "--edge", "query>last", "--limit", 1)
    assert "query>last" in {*table(run, "knockout").edge}


def test_an_old_runs_cases_that_were_edited_are_noticed(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/runs-3520f13.zip", tmp_path)
    run = tmp_path / "sample"
    lines = (run / "cases.jsonl").read_text().splitlines(keepends=True)
    (run / "cases.jsonl").write_text("".join(lines[2:]))
    before, gone = contents(run), json.loads(lines[0])["id"]
    assert gone in {*table(run, "knockout").id} - {*ks.Results(run).table("knockout").id}
    assert contents(run) == before
    assert "edited or cut short" in refused("knockout", "--run", run)


def test_old_rows_are_held_to_their_data_from_the_first_command_on(tmp_path, edited):
    run = old_run(tmp_path, "format-3")
    assert "measured already" in succeed("attention-flow", "--run", run)
    copy = edited("attention_flow", ("step.studied_span(FLOWS.get(name, name))", '"query"'))
    assert "`studied` has changed" in copy("--run", run).stderr
