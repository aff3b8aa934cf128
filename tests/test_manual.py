"""The manual's commands work, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

from helpers import ROOT, succeed
from knowstream.shipped import FILES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def without_results(text):
    """What stays the same on another model: neither numbers nor verdicts."""
    return " ".join(re.sub(r"\b(holds|fails|undecided)\b|-?[\d.]+(e-\d+)?", " ", text).split())


def test_the_tutorials_commands_print_what_it_shows(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    page = (ROOT / "docs/tutorial.md").read_text()
    blocks = re.findall(r"(?s)```(sh|text)\n(.*?)```", page)
    assert [kind for kind, _ in blocks] == ["sh", "text"] * 4
    for (_, commands), (_, shown) in zip(blocks[::2], blocks[1::2], strict=True):
        commands = commands.replace("HuggingFaceTB/SmolLM2-135M", f"{model} --max-new-tokens 3")
        lines = commands.replace("\\\n", "").splitlines()
        printed = "".join(succeed(*shlex.split(line)[1:]) for line in lines)
        for line in shown.splitlines():
            words = iter(re.findall(r"[a-z_>]+", without_results(printed)))
            assert all(word in words for word in re.findall(r"[a-z_>]+", without_results(line)))
    for name in re.findall(r"\\input\{(.*)\}", page):
        assert (tmp_path / f"paper/{name}.tex").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_the_code_names_only_pages_that_exist():
    files = [
        file
        for part in ("common", "analyses", "benchmarks")
        for file in (ROOT / part).rglob("*.py")
    ]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and all((ROOT / name).is_file() for name in named)


def test_the_help_says_what_each_command_does():
    listed = succeed("--help")
    for name in FILES:
        assert re.search(rf"(?m)^  {name} +(\d\d\. )?[A-Z]\w* \w+", listed), name
