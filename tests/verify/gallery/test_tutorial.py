"""The tutorial's two scripts, and the report that it shows."""

from tests.manual.pages import blocks


def test_it_goes_from_not_exact_to_exact(preloaded, tmp_path):
    reports = []
    for script in blocks("start", "python")[:2]:
        (tmp_path / "train.py").write_text(script)
        reports.append(preloaded.verify(tmp_path / "train.py", arguments=["{dir}"]))
    assert [report["verdict"] for report in reports] == ["not exact", "exact"]
    first = reports[0]["first_difference"]
    shown = [*(check["detail"] for check in reports[0]["checks"]), f"step {first['step']},", first["description"]]
    shown.append(f"{first['cause']}. {first['explanation'][:50]}")
    assert all(part in blocks("start", "text")[0] for part in shown)
