"""The examples on real data. CI repeats these through the accelerator's branches."""

import re
import sys

import pytest

from examples import digits, trade

pytestmark = pytest.mark.thorough


def printed(example, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    example.main()
    return capsys.readouterr().out


@pytest.mark.accelerator
def test_digits(tmp_path, monkeypatch, capsys):
    text = printed(digits, ["--save", tmp_path / "digits.png"], monkeypatch, capsys)
    before, after = map(float, re.findall(r": ([\d.]+)% of", text))
    assert 100 - after < 0.55 * (100 - before) and after == pytest.approx(93, abs=0.7), text


@pytest.mark.accelerator
def test_trade(data_dir, tmp_path, monkeypatch, capsys):
    files = data_dir / "trade/trade.csv", data_dir / "trade/agreements.csv"
    text = printed(trade, [*files, "--save", tmp_path / "trade.png"], monkeypatch, capsys)
    for estimate, error in (trade.PUBLISHED | trade.PUBLISHED_WITH_PAIRS).values():
        assert text.count(f"{estimate:.3f} ({error:.3f})") == 2, text
    assert "Without agreements, trade between countries in 2006" in text
