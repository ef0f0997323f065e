import pytest


@pytest.fixture(autouse=True)
def _charts_only_where_asked_for(request, monkeypatch):
    if not request.node.get_closest_marker("draws_curves"):
        for kind in ("curve_charts", "trade_off_charts"):
            monkeypatch.setattr(f"gd2po_trl.comparison.charts.{kind}", lambda comparison: [])
