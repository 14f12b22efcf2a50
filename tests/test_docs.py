"""The Python blocks of each page run in order, as one script."""

import re
from pathlib import Path

import pytest

import jaxgap as jg

ROOT = Path(__file__).parents[1]


def script(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.S | re.M))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if script(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(script(page), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", jg.__all__)
def test_public_name_has_an_example_and_a_place_in_the_reference(name):
    assert f"::: jaxgap.{name}\n" in (ROOT / "docs" / "api.md").read_text()
    assert name in ("datasets", "plot") or ">>>" in getattr(jg, name).__doc__
