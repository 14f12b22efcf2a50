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


def test_digits(tmp_path, monkeypatch, capsys):
    text = printed(digits, ["--save", tmp_path / "digits.png"], monkeypatch, capsys)
    after = float(re.search(r"After: ([\d.]+)%", text)[1])
    assert "gap 0\n" in text and after == pytest.approx(83.8, abs=0.5), text


def test_trade(data_dir, tmp_path, monkeypatch, capsys):
    arguments = [data_dir / "trade/trade.csv", "--save", tmp_path / "trade.png"]
    rows = printed(trade, arguments, monkeypatch, capsys).splitlines()[1:5]
    for row, (estimate, error) in zip(rows, trade.PUBLISHED.values(), strict=True):
        assert row.count(f"{estimate:.3f} ({error:.3f})") == 2, row
