import sys

import pytest

from pytensor_fastpath.__main__ import main
from pytensor_fastpath.tools import demo


@pytest.mark.compiles
def test_the_demo_runs_without_matplotlib(monkeypatch, capsys):
    for name in ("matplotlib", "matplotlib.colors"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(demo, "HOMES", 1500)
    monkeypatch.setattr(demo, "COUNTIES", 30)
    monkeypatch.setattr(sys, "argv", ["pytensor_fastpath", "demo", "--draws", "200"])
    assert main() == 0
    printed = capsys.readouterr().out
    assert "times faster" in printed and "posterior predictive" in printed
    assert "posteriors agree" in printed
    assert "sparse_constant_product" in printed


def test_too_few_draws(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pytensor_fastpath", "demo", "--draws", "0"])
    with pytest.raises(SystemExit):
        main()
    assert "at least 50" in capsys.readouterr().err
