"""The Python blocks of each page run in order, and print what the text block after them shows."""

import re
from pathlib import Path

import pytest

import jaxgap as jg

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?", re.S | re.M)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.thorough] * (page.name != "README.md"))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


def words_and_figures(text):
    """A count of steps depends on rounding, and is left out."""
    text = re.sub(r"\d+ steps", "steps", text)
    return "".join(NUMBER.sub("#", text).split()), [*map(float, NUMBER.findall(text))]


@pytest.mark.parametrize("page", PAGES)
def test_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, shown in BLOCK.findall(page.read_text()):
        exec(compile(code, str(page), "exec"), names)
        printed = capsys.readouterr().out
        (words, figures), (shown_words, shown_figures) = map(words_and_figures, (printed, shown))
        assert words == shown_words, printed
        assert figures == pytest.approx(shown_figures, rel=0.03, abs=1e-4), printed


@pytest.mark.parametrize("name", jg.__all__)
def test_public_name_has_an_example_and_a_place_in_the_reference(name):
    assert f"::: jaxgap.{name}\n" in (ROOT / "docs" / "api.md").read_text()
    assert name in ("datasets", "plot") or ">>>" in getattr(jg, name).__doc__
