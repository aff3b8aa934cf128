"""The report's page in Chromium: `make test-browser`. planted_rivers.py has its numbers."""

import io
import json
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode
from xml.etree import ElementTree

import pandas as pd
import pytest

import planted_rivers
from helpers import ROOT, succeed, without_figures, write_rows
from knowstream.files.storage import as_csv, read_csv
from planted_rivers import HOSTILE, IDS, MEASURED

pytestmark = pytest.mark.browser
STORED = ROOT / "tests/fixtures/format-2"  # every step of a tiny model, on the bundled sample


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The planted run, with its own page and with one that has the stored run beside it."""
    folder = planted_rivers.run(tmp_path_factory.mktemp("rivers")).path
    succeed("report", folder)
    succeed("report", folder, STORED, "--out", folder / "both.html")
    (folder / "elsewhere.html").write_text("<link rel=icon href=data:,>Elsewhere")
    return folder


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    assert chromium, "Install Chromium, and put it on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def tab(browser, folder):
    """Opens a page. It may log no error or warning, open no dialog and fetch nothing."""

    @contextmanager
    def opened(url):
        page, faults = browser.new_page(viewport={"width": 1300, "height": 800}), []
        allowed = ("data:", "blob:", folder.as_uri())
        page.on(
            "console", lambda said: said.type in ("error", "warning") and faults.append(said.text)
        )
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(allowed) or faults.append(r.url))
        page.goto(url)
        yield page
        page.close()
        assert not faults

    return opened


@pytest.fixture(scope="module")
def shared_page(tab, folder):
    with tab((folder / "report.html").as_uri()) as page:
        yield page


@pytest.fixture
def page(shared_page):
    visit(shared_page, "summary")
    return shared_page


@pytest.fixture(scope="module")
def both(tab, folder):
    with tab((folder / "both.html").as_uri()) as page:
        yield page


def visit(page, place, **state):
    page.evaluate(
        """hash => location.hash === hash || new Promise(done => {
            addEventListener("hashchange", () => done(), {once: true}); location.hash = hash })""",
        f"#{place}?{urlencode(state)}",
    )


def drawn(figure):
    """The figure, once scrolling to it has drawn it."""
    figure.scroll_into_view_if_needed()
    figure.locator("svg .role-mark path").first.wait_for(state="attached")
    return figure


def first_figure(page, place):
    return drawn(page.locator(f"#{place} figure").first)


def saved(figure, kind):
    with figure.page.expect_download() as download:
        figure.get_by_role("button", name=kind).click()
    return download.value


def numbers(figure):
    return read_csv(saved(figure, "CSV").path())


def texts(locator):
    return [" ".join(text.split()) for text in locator.all_text_contents()]


def menus(page):
    return page.input_value("#question"), page.input_value("#condition")


def assert_shows(page, n, condition):
    assert menus(page) == (IDS[n], condition)
    assert page.text_content("#prompt") == planted_rivers.case(n, condition).prompt


def test_the_address_holds_the_case_also_after_leaving_the_page(page, tab, folder):
    page.select_option("#question", IDS[2])
    page.select_option("#condition", "fake")
    with tab(page.url) as other:
        assert_shows(other, 2, "fake")
        assert 0 <= other.locator("#viewer").bounding_box()["y"] < 100
        other.select_option("#question", IDS[10])
        other.click("nav >> text=Claims")  # a link keeps the choices
        other.goto((folder / "elsewhere.html").as_uri())
        other.go_back()
        assert_shows(other, 10, "fake")
        other.evaluate("new Promise(done => { onhashchange = () => done(); history.go(-2) })")
        assert_shows(other, 2, "fake")


def test_an_address_that_the_page_lacks_is_named(page):
    assert page.is_hidden("#absent")
    visit(page, "viewer", question=HOSTILE)
    assert HOSTILE in page.inner_text("#absent") and page.is_visible("#absent")


def test_a_chart_is_saved_as_shown(page, folder):
    visit(page, "flow")
    page.select_option("#flow select", f"questions, {HOSTILE}")
    figure = first_figure(page, "flow")
    rows = read_csv(folder / "attention_flow_summary.csv")
    rows = rows[(rows.dataset == HOSTILE) & (rows.flow == "kc") & (rows.measure == "total")]
    download = saved(figure, "CSV")
    assert download.suggested_filename.replace("_", "").removesuffix(".csv").isalnum()
    table = pd.read_csv(download.path()).dropna().reset_index(drop=True)
    assert table.pop("of")[0].endswith(HOSTILE) and "made-up" in table.pop("run")[0]
    assert table.pop("figure")[0].startswith("kc")
    assert "low" not in table  # of 14 questions
    expected = pd.read_csv(io.StringIO(as_csv(rows[[*table]])))  # with its guard against formulas
    pd.testing.assert_frame_equal(table, expected, check_dtype=False)

    svg = ElementTree.parse(saved(figure, "SVG").path()).getroot()
    words = " ".join(svg.itertext())
    assert all(text in words for text in ("key → context", "made-up", "n = 14", HOSTILE))
    lines = svg.iterfind(".//*[@aria-roledescription='line mark']")
    shown = figure.locator("[aria-roledescription='line mark']").all()
    assert [line.get("d") for line in lines] == [line.get_attribute("d") for line in shown] != []
    png = saved(figure, "PNG").path().read_bytes()
    assert png[1:4] == b"PNG" and int.from_bytes(png[16:20]) == 3 * int(svg.get("width"))

    with page.expect_download() as download:
        page.click("a[download='claims.csv']")
    assert download.value.path().read_bytes() == (folder / "claims.csv").read_bytes()


def tooltip_at(page, figure, layer, across=0.5):
    """Points at some fraction of a layer's width, near the top of the chart. Gives the tooltip's
    numbers for each series."""
    figure.evaluate("node => node.scrollIntoView({block: 'center'})")
    box = figure.locator(".mark-rect.role-mark").first.bounding_box()  # the stages' bands
    page.mouse.move(box["x"] + box["width"] * (layer + across) / 8, box["y"] + 3)
    at_layer = page.locator(f"td:nth-child(2):text-is('{layer}')")
    tooltip = page.locator("#vg-tooltip-element.visible", has=at_layer)
    tooltip.wait_for()
    rows = [texts(row.locator("td")) for row in tooltip.locator("tbody tr").all()]
    return {series: numbers for series, _, *numbers in rows}


def test_the_tooltip_and_the_table_give_every_series_at_a_layer(page):
    visit(page, "viewer", question=IDS[1], condition="fake")
    figure = first_figure(page, "curves")
    for layer, across in ((0, 0.1), (4, 0.9), (5, 0.1), (7, 0.9)):
        readable = "yes" if layer >= 2 else "no"
        shown = tooltip_at(page, figure, layer, across)
        assert [*shown.values()] == [["-3.5", readable], [str(layer - 8), readable]]
    figure.get_by_role("button", name="Table").press("Enter")
    assert texts(figure.locator("tbody tr").nth(8 + 5).locator("td"))[1:] == ["5", "-3", "yes"]

    visit(page, "flow", flow="questions, rivers")
    values = tooltip_at(page, first_figure(page, "flow"), 1)
    assert [*values] == ["gold", "fake", HOSTILE]
    assert values["fake"] == ["12.09", "10"]
    visit(page, "flow")
    mean, low, high, n = map(float, tooltip_at(page, first_figure(page, "flow"), 1)["fake"])
    assert low < mean < high and n == 24


def test_the_saved_numbers_of_the_lens_say_which_layers_are_readable(page):
    visit(page, "lens")
    rows = numbers(first_figure(page, "lens"))
    assert rows.groupby("readable").layer.agg(set).to_dict() == {
        "no": {0, 1},
        "yes": {*range(2, 8)},
    }


def test_a_phone_shows_the_layer_beside_its_values(tab, folder):
    with tab((folder / "report.html").as_uri()) as page:
        page.set_viewport_size({"width": 400, "height": 700})
        figure = first_figure(page, "flow")
        for layer in (1, 4, 7):
            tooltip_at(page, figure, layer)
            box = page.locator("#vg-tooltip-element table").bounding_box()
            assert box["x"] >= 0 and box["x"] + box["width"] <= 400
        figure.get_by_role("button", name="Table").click()
        figure.locator(".scroll").evaluate("node => node.scrollLeft = 1000")
        assert figure.locator("tbody td").nth(1).bounding_box()["x"] >= 0


def test_two_data_sets_are_saved_under_two_names(page):
    names = set()
    for view in ("questions, rivers", "questions, all data sets"):
        visit(page, "flow", flow=view)
        assert page.is_hidden("#flow .absent")
        names.add(saved(first_figure(page, "flow"), "CSV").suggested_filename)
    assert len(names) == 2
    visit(page, "flow", flow="questions, lakes")
    assert "lakes" in page.inner_text("#flow .absent") and page.is_visible("#flow .absent")


def test_a_claims_link_leads_to_its_panel_with_the_focus_and_back(tab, folder):
    with tab((folder / "report.html").as_uri()) as page:
        page.click("#W2 > summary b")
        link = page.locator("#W2 a[data-claim]")
        link.focus()
        before = page.evaluate("scrollY")
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.closest('.exhibit').id") == "flow"
        assert page.locator("#flow figcaption strong").first.inner_text().startswith("kq")
        assert "stage 2" in page.inner_text("#flow .tested") and page.evaluate("scrollY") != before
        page.go_back()
        page.wait_for_function("y => scrollY === y", arg=before, timeout=5000)


def test_back_undoes_one_whole_search(tab, folder):
    with tab((folder / "report.html").as_uri()) as page:
        page.locator("#search").press_sequentially('"Cairo?"')
        assert not page.inner_text("#matches").startswith("0 ")
        first = menus(page)
        page.locator("#search").select_text()
        page.locator("#search").press_sequentially("nothing")
        page.go_back()
        page.wait_for_function("() => document.querySelector('#search').value.includes('Cairo')")
        assert menus(page) == first


def test_the_lens_names_a_forced_key_as_such(both):
    visit(both, "viewer", run=STORED.name, question="sample-questions/q04", condition="fake")
    assert "It never gave the external answer" in first_figure(both, "curves").text_content()


def test_missing_layers_are_gaps(page):
    visit(page, "viewer", question=IDS[0], condition="gold")
    for place, series in (("curves", 4), ("flow", 3)):
        figure = first_figure(page, place)
        rows = numbers(figure)
        assert sorted({*rows.dropna().layer}) == MEASURED and rows["mean"].min() >= 5
        assert {mean for mean, *_ in tooltip_at(page, figure, 2).values()} == {"not measured"}
        line = figure.locator("[aria-roledescription='line mark']").first.get_attribute("d")
        assert [piece.count("L") + 1 for piece in line.split("M")[1:]] == [2, 1, 3]
        assert figure.locator(".mark-symbol.role-mark path").count() == series * len(MEASURED)
    cells = first_figure(page, "tracing").locator(".mark-rect.role-mark").first.locator("path")
    lefts = [cell.bounding_box()["x"] for cell in cells.all()]
    assert [round((x - lefts[0]) / (lefts[1] - lefts[0])) for x in lefts] == MEASURED
    bars = first_figure(page, "silenced-perplexity")
    assert texts(bars.locator(".role-mark text")) == ["not measured"]
    bars.locator(".strips_marks line").first.hover(force=True)
    page.locator("#vg-tooltip-element.visible", has_text="no_ek").wait_for()
    assert texts(page.locator("#vg-tooltip-element td:nth-child(2)")) == ["gold", "gold"]


def test_the_cases_that_followed_the_false_passage(page):
    for only, expected in (("memory", 6), ("neither", 1), ("passage", 17)):
        page.select_option("#only", only)
        assert page.locator("#question option").count() == expected
    assert_shows(page, 1, "fake")
    assert texts(page.locator("#prompt mark.planted")) == ["Volga"]
    assert "It followed the false passage" in page.inner_text("#response")
    page.select_option("#question", IDS[2])
    assert_shows(page, 2, "fake")
    page.select_option("#condition", "gold")
    assert_shows(page, 2, "gold")
    assert page.input_value("#only") == ""


def test_a_cases_lens_names_its_answers_and_where_one_overtakes(page):
    visit(page, "viewer", question=IDS[1], condition="fake")
    figure = first_figure(page, "curves")
    assert figure.locator(".role-legend-label text").all_text_contents() == [
        "“Thames” (internal), token “ Th”",
        "“Volga” (external = planted), token “ Vol”",
    ]
    assert "overtakes “Thames” (internal) at layer 5" in figure.locator("figcaption").inner_text()
    assert figure.locator("svg >> text=not readable").count() == 1
    stages = figure.locator(".mark-rect.role-mark").first.bounding_box()
    dashes = figure.locator(".role-mark [stroke-dasharray]").first.bounding_box()
    assert 8 * (dashes["x"] - stages["x"]) / stages["width"] == pytest.approx(5.5, abs=0.1)


@pytest.mark.parametrize(
    ("search", "hits"),
    [
        ("Cairo ", [1, 0]),  # in a question, and then in another question's passage
        ("river cairo", [1, 0]),
        ("Danube", [3]),
        ("zurich", [2]),
        ("Jorn", [0]),
        ("no idea", [23]),
        ("rhine", [3]),  # only a flipped response has it
        ("</script>", [10]),
        ("Okapi", []),  # every prompt opens with it
    ],
)
def test_search(page, search, hits):
    page.fill("#search", search)
    assert page.inner_text("#matches").startswith(f"{len(hits)} of this page's 24")
    assert page.is_visible("#case") == bool(hits)
    if hits:
        listed = page.locator("#question option").evaluate_all("all => all.map(o => o.value)")
        assert listed == [IDS[n] for n in hits] and menus(page)[0] == listed[0]


def test_a_flip_is_shown_under_its_condition(page):
    visit(page, "viewer")
    page.select_option("#only", "flipped")
    assert_shows(page, 3, "closed_book")
    assert texts(page.locator("#flips td")) == ["kape:1", "no_ik", "Thames", "Rhine"]
    assert 0 < page.locator("#flips").bounding_box()["y"] < 600
    page.select_option("#condition", "gold")
    assert page.inner_text("#flips") == ""


def test_a_claim_leads_to_a_figure_of_its_tests(page, folder):
    assert page.locator(".claim").count() == 16 and not page.locator(".claim[open]").count()
    top, bottom = (page.locator(name).bounding_box()["y"] for name in ("#W1", "#G4"))
    assert bottom - top < 600
    page.click("#W4 >> text=tests: 16 hold")
    tests = read_csv(folder / "claims_tests.csv").query("claim == 'W4' and dataset == 'average'")
    columns = ["test", "mean", "low", "high", "n", "verdict"]
    shown = numbers(first_figure(page, "W4"))[columns]
    assert shown.to_numpy().tolist() == tests[columns].head(4).to_numpy().tolist()
    assert page.locator("#W4 figure").count() == 4

    page.click(
        "#W4 >> text=Flow per key token"
    )  # the fake key is twice as long, with twice the flow
    assert page.url.endswith("#flow-per-token")
    curves = numbers(first_figure(page, "flow-per-token")).dropna().groupby("condition")["mean"]
    assert [*curves.get_group("fake")] == [*curves.get_group("gold")]


def test_the_opening_the_terms_and_the_navigation(page, folder):
    opening = page.inner_text(".opening")
    assert "right on 96% of 24 questions" in opening and "bundled sample" not in opening
    assert f"{(pd.read_csv(folder / 'claims.csv').verdict == 'not run').sum()} not run" in opening
    assert ["arXiv:2505.11995" in text for text in texts(page.locator(".paper"))] == [True, False]
    page.click("#flow .terms summary")
    assert "from the key to the question" in page.inner_text("#flow dt:text-is('kq') + dd")
    page.click("nav >> text=Every file")
    assert page.evaluate("scrollY") > 1000 and page.locator("nav").bounding_box()["y"] == 0


def test_steps_that_are_out_of_date_or_missing(page, folder):
    flow, lens = texts(page.locator(".warning", has_text="Out of date"))
    assert "cases were added" in flow and flow.endswith(f"attention-flow --run {folder.name}")
    assert "stopped early" in lens and lens.endswith(f"logit-lens --run {folder.name}")
    assert "attention_flow has not finished" in page.text_content("#W1")
    assert f"knowstream saliency --run {folder.name}" in page.inner_text("#flow-saliency")


def test_an_answer_is_shown_with_its_sources(page):
    buttons, source = page.locator(".answer button"), page.locator(".answer .source")
    assert texts(buttons) == ["No neither", "idea passage"]
    assert source.text_content() == planted_rivers.case(23, "gold").passage
    assert source.get_attribute("title") == "4 nats"  # the first sentence has no source
    assert not page.locator(".answer ol").count()  # not every part of a prompt is a document
    buttons.last.click()
    assert [button.get_attribute("aria-pressed") for button in buttons.all()] == ["false", "true"]
    assert source.evaluate("node => getComputedStyle(node).backgroundColor").endswith(", 0.8)")


@pytest.fixture(scope="module")
def log_report(model, folder):
    """The page of 40 answers, and what `knowstream report` printed."""
    rows = [*map(json.loads, (ROOT / "tests/inputs/logs/langchain.jsonl").read_text().splitlines())]
    rows = [row | {"id": name} for name, row in zip(("plans", "drug"), rows, strict=True)]
    for number in range(38):
        said = f"Pier {number} has a refund policy." if number < 3 else f"Pier {number} is open."
        rows.append({"id": number, "query": f"And pier {number}?", "docs": [said], "result": said})
    log, run = write_rows(folder / "log.jsonl", rows), folder / "log"
    with without_figures():
        succeed("sources", "--run", run, "--model", model, "--cases", log, "--max-new-tokens", 1)
    return (run / "report.html").as_uri(), succeed("report", run)


def test_a_logs_report_has_its_answers_and_none_of_the_papers(tab, log_report):
    address, printed = log_report
    assert "not run" not in printed and "finds 4 sentences in which" in printed
    with tab(address) as page:
        assert texts(page.locator("h2")) == ["Where each answer came from", "Every file"]
        assert "not run" not in page.text_content("nav ~ div, #files ~ details").lower()
        rows = page.locator(".answer:visible > summary")
        assert rows.count() == 40 == page.locator("summary .tally:has(.said)").count()
        page.select_option("#verdict", "changed")
        assert rows.count() == 2 and all("2 changed" in text for text in texts(rows))
        page.select_option("#verdict", "")
        page.fill("#find", '"Refund policy?"')
        found = texts(rows)  # policy.pdf speaks of refunds too
        assert len(found) == 4 and sum("has a refund policy" in text for text in found) == 3


def test_an_answers_address_opens_it_with_its_verdicts(tab, log_report):
    with tab(log_report[0]) as page:
        page.click(".answer[data-name='30'] > summary")
        address = page.url
    with tab(address) as page:
        sentence = page.locator(".answer[data-name='30'] button")
        assert "Pier 30 is open." in sentence.inner_text()
        assert 0 < sentence.bounding_box()["y"] < 800
        visit(page, "sources-of-answers", answer="nothing")
        assert "does not hold" in page.inner_text("#no-answer")


def test_a_sentence_says_its_source_in_words_and_an_invented_one_has_none(tab, log_report):
    with tab(log_report[0]) as page:
        page.set_viewport_size({"width": 400, "height": 700})
        visit(page, "sources-of-answers", answer="drug")
        answer = page.locator(".answer[data-name=drug]")

        def choose(text):
            sentence = answer.locator(".sentence", has=page.locator("button", has_text=text))
            sentence.locator("button").focus()
            page.keyboard.press("Enter")
            box = sentence.locator(".why").bounding_box()
            assert 0 < box["y"] < 700 and box["x"] + box["width"] <= 400
            return sentence.locator(".why").inner_text()

        assert "leaflet.pdf, page 1" in choose("during pregnancy")
        assert "should not be taken during pregnancy" in choose("during pregnancy")
        assert choose("grapefruit").startswith("No source")
        assert {s.get_attribute("title") for s in answer.locator(".source").all()} == {"0 nats"}


def test_several_runs_stand_side_by_side(both):
    assert ["bundled sample" in text for text in texts(both.locator(".opening"))] == [False, True]
    assert texts(both.locator("#W4 summary .verdict")) == ["holds", "undecided"]
    left, right = (drawn(both.locator("#flow figure").nth(index)) for index in (0, 1))
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert [numbers(figure).layer.max() for figure in (left, right)] == [7, 3]
    ticks = [texts(f.locator("[aria-label^='Y-axis'] text")) for f in (left, right)]
    assert ticks[0] == ticks[1] != []
    assert both.locator(".exhibit").count() == both.locator(".exhibit:has(figure)").count() == 13
    for place, marks in (("stage-knockout", 4 * 4), ("silenced-accuracy", 3 * 5)):
        cells = first_figure(both, place).locator(".mark-rect.role-mark").first
        assert cells.locator("path").count() == marks

    both.select_option("#run", STORED.name)
    both.select_option("#question", "sample-questions/q04")
    both.reload()
    assert both.input_value("#run") == STORED.name and "Canada" in both.inner_text("#about")
    assert "token no. " in first_figure(both, "curves").text_content()  # it has no `token_text`


def test_a_phone_needs_no_sideways_scrolling(both):
    both.set_viewport_size({"width": 380, "height": 700})
    visit(both, "W4", question=IDS[10])
    for place in ("W4", "flow", "curves"):
        first_figure(both, place)
    both.wait_for_function("() => document.documentElement.scrollWidth <= 380", timeout=5000)
    assert both.locator("nav").evaluate("nav => nav.scrollWidth <= nav.clientWidth")
