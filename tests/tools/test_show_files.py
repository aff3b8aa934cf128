"""What `ks.show` draws and saves, its command, its errors, and the example notebook."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from nnsight.modeling.transformers import TransformersModel

import knowstream as ks
from helpers import OWN_CASES, ROOT, refused, succeed, write_rows
from knowstream.files.storage import read_csv
from knowstream.model.load import load
from knowstream.tools.show import labels
from test_notebook import state

TEXT = "The Eiffel Tower stands in"
MARKUP = '=1+1 </script><script>window.ran=1</script> "a" \\ {{b}}\nend'


def written(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_the_command_writes_every_format_with_the_tokens_in_it(model, tmp_path):
    files = [tmp_path / "new" / f"a.{suffix}" for suffix in ("png", "svg", "PDF", "html", "csv")]
    outs = [f"--out={file}" for file in files]
    said = succeed(
        "show", "lens", TEXT, "--model", model, "--answer", "Paris", "--span", "[1,-1]", *outs
    )
    assert '"\u00b7Paris" has p' in said and files[0].read_bytes()[1:4] == b"PNG"
    assert files[2].read_bytes()[:4] == b"%PDF" and "vegaEmbed" in files[3].read_text("utf-8")
    top, texts = (
        read_csv(files[4]).query("rank == '1' and answer == ''"),
        written(files[1].read_bytes()),
    )
    assert len(top) == 2 * top.layer.nunique()
    for row in top.itertuples():
        assert labels.shortened(labels.spelled(row.predicted), 12) in texts
        assert f"{labels.spelled(row.token)} [{row.position}]" in texts


def test_painted_text_stays_text(model, tmp_path):
    picture = ks.show("attention", model, MARKUP, answer="x")
    shown = "".join(written(picture._repr_svg_()))
    assert MARKUP.replace("\n", "\\n").replace(" ", "") in shown
    picture.save(tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text("utf-8").count("</script>") == 2
    picture.save(tmp_path / "a.csv")
    tokens = [line.split(",")[2] for line in (tmp_path / "a.csv").read_text("utf-8").splitlines()]
    assert "'+" in tokens and "+" not in tokens


@pytest.mark.browser
def test_the_html_draws_offline_and_has_tooltips(model, tmp_path):
    from playwright.sync_api import sync_playwright

    ks.show("attention", model, MARKUP, answer="x").save(page_file := tmp_path / "a.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(page_file.as_uri())
        page.locator(".mark-text.role-mark text").nth(3).hover(force=True)
        assert "[3]" in page.locator("#vg-tooltip-element.visible").inner_text()
        assert page.evaluate("window.ran") is None
    assert requests == [page_file.as_uri()] and not faults


@pytest.mark.parametrize("family", ["llama-2", "gpt-2"])
def test_labels_keep_spaces_and_characters_of_several_tokens(model_of, family):
    encoder = load(str(model_of(family)), None, "cpu", "float32").encoder
    character = "\u6771" * (family == "gpt-2")  # the tiny Llama's vocabulary has no bytes
    texts = labels.texts_of(encoder, encoder.text_ids(f"It is{character} in Rome"))
    parts = "".join(f"{character}({n}/3)" for n in (1, 2, 3) if character)
    assert "".join(texts).strip() == f"It is{parts} in Rome"
    assert labels.spelled(" a\x00\u200b") == "\u00b7a\\x00\\u200b"
    assert encoder.vocabulary == encoder.tokenizer.batch_decode(
        [[n] for n in range(len(encoder.tokenizer))]
    )


def test_a_loaded_model_is_left_as_it_was_and_no_file_stays(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = TransformersModel(str(model), task="text-generation", dispatch=True)
    before = state(net)
    ks.show("saliency", net, TEXT)
    picture = ks.show("causal-tracing", net, "the Eiffel Tower is in", samples=1)
    assert "'Eiffel Tower' as the subject" in capsys.readouterr().err and "* (" in picture.caption
    ks.show("attention", net, '{"a": "last"}')
    assert capsys.readouterr().err.count("Warning: ") == 2
    assert state(net) == before and not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("analysis", "prompt", "options", "said"),
    [
        ("lense", TEXT, {}, "Choose one of lens"),
        ("lens", " ", {}, "has no word"),
        ("lens", [TEXT, TEXT], {}, "one prompt"),
        ("lens", [{"role": "user", "content": "Who?"}], {"condition": "x"}, "has no x case"),
        ("attention", TEXT, {"layers": [0, 2]}, "or neighbours"),
        ("attention", TEXT, {"span": "body"}, "no span 'body'"),
        ("lens", 3, {}, "as a string, or as a case"),
        ("lens", {"passage": "So."}, {}, "^Your input, row 1"),
        ("lens", OWN_CASES, {}, "3 questions. Choose one with the option `id`: nile, tower"),
        ("lens", OWN_CASES, {"id": "nile", "condition": "fake"}, "Choose one of closed_book, gold"),
        ("lens", TEXT, {"condition": "fake"}, "the prompt is a string"),
        ("lens", TEXT, {"samples": 2}, "lens has no option `samples`. It has answer, span"),
        ("lens", TEXT, {"answer": ""}, "has to be one text"),
        ("lens", TEXT, {"components": "all"}, "one component at a time"),
        ("lens", "Go on " * 3000, {}, "longer than the model's"),
        ("tracing", "it stands in", {}, "option `subject`"),
        ("tracing", TEXT, {"samples": 0}, "`samples`: 0 is not in the range"),
        ("tracing", TEXT, {"subject": "Louvre"}, "no span 'Louvre'. Give whole words"),
        ("patching", TEXT, {}, "Give it as `donor`"),
        ("patching", TEXT, {"donor": TEXT}, "one that differs"),
        ("patching", TEXT, {"donor": "It is in", "answer": "a", "donor_answer": "a"}, "both have"),
        ("attention", TEXT, {"span": [99]}, "positions 0 to"),
        ("attention", TEXT, {"layers": "2-99"}, "The layers are 0 to 3"),
        ("attention", TEXT, {"layers": "3-1"}, "The layers are 0 to 3"),
        ("attention", TEXT, {"head": 99}, "The heads are 0 to"),
        ("sources", TEXT, {}, "one sentence, so it has no sources"),
        ("sources", f"So. {TEXT}", {"answer": "Paris", "sentence": 1}, "sentences 0 to 0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(model, analysis, prompt, options, said):
    with pytest.raises(ks.UserError, match=said):
        ks.show(analysis, model, prompt, **options)


def test_the_command_refuses_before_it_loads_a_model(tmp_path):
    start = "show", "lens", "--model", "no/such-model"
    assert "either a prompt" in refused(*start)
    assert "ends in .png" in refused(*start, TEXT, "--out", "a.jpg")
    assert "not JSON" in refused(*start, "--case", "{'question': 'Who?'}")
    file = write_rows(tmp_path / "cases.jsonl", OWN_CASES)
    assert "No question has the id x" in refused(*start, "--case", file, "--id", "x")
    assert "No model is chosen" in refused("show", "lens", "--case", json.dumps(OWN_CASES[0]))


def test_analyse_names_no_temporary_file(model):
    net = TransformersModel(str(model), task="text-generation")
    with pytest.raises(ks.UserError, match=r"If you have a prompt, draw it with ks\.show"):
        ks.analyse("logit_lens", net, TEXT * 30)
    with pytest.raises(ks.UserError, match=r"^Your input, row 1"):
        ks.analyse("logit_lens", net, [{"passage": TEXT}])
    with pytest.raises(ks.UserError, match="Each case is a dict"):
        ks.analyse("logit_lens", net, [TEXT])


@pytest.mark.slow
def test_the_example_notebook_runs_in_jupyter(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/one_prompt.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell('ks.show("lense", model, prompt)'))
    notebook.cells[-1].metadata.tags = ["raises-exception"]
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    lens, saliency, tracing = (
        written(output.data["image/svg+xml"])
        for output in outputs
        if "image/svg+xml" in output.get("data", {})
    )
    assert "\u00b7Paris" in lens and "Rome" in saliency and "iffel* [2]" in tracing
    assert (tmp_path / "tracing.pdf").exists() and len(outputs[-1].traceback) == 1
