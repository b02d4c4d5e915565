from dataclasses import asdict

import pytest

from bench.__main__ import main
from bench.cases import OURS, Case
from bench.results import MEASURED, OUT_OF_MEMORY, WRONG_ANSWER, Result, append_line

MACHINE = {
    "device": "cpu",
    "hardware": "Some CPU, 2 threads",
    "versions": {"torch": "2.9"},
    "date": "2026-01-01",
}
SMALL, LARGE = Case("layer", "small", 32), Case("layer", "data/a|b $x^$.csv", 32)


def save(path, rows):
    """A number is a time in milliseconds, and text is another status."""
    append_line(path, {"machine": MACHINE})
    for size, (case, row) in enumerate(rows.items(), 1):
        for peer, value in row.items():
            timed = not isinstance(value, str)
            result = Result(MEASURED, value / 1e3, 0.0, 5, 2**25, edges=10**size) if timed else Result(value)
            append_line(path, {"case": asdict(case), "peer": peer, "result": asdict(result)})
    return str(path)


@pytest.fixture
def saved(tmp_path):
    rows = {
        SMALL: {OURS: 1, "PyG": 10, "bag": 2, "limit: gather": 0.5, f"{OURS} Triton": 1.25},
        LARGE: {OURS: 10, "PyG": OUT_OF_MEMORY, "bag": 80, "composed": WRONG_ANSWER},
    }
    return save(tmp_path / "run.jsonl", rows)


def printed(capsys, *arguments):
    assert main(["report", *arguments]) == 0
    return capsys.readouterr().out


def test_speed_up_is_over_the_fastest_real_peer(saved, capsys):
    text = printed(capsys, saved)
    assert "Some CPU, 2 threads. torch 2.9." in text
    assert "| layer | 2 | 4.00x | 8.00x | 2.00x (small, F=32) |" in text
    assert (
        "| small, F=32 | 1.00 | 1.25 | 10.0 | **2.00** |  | 0.500 | 2.00x | 0.800x | 2.00x | 32 | 32 |"
        in text
    )
    assert r"| a\|b \$x^\$.csv, F=32 | 10.0 |  | out of memory | **80.0** | wrong answer |" in text
    assert "### Failures" in text


def test_memory_table(saved, capsys):
    assert "F=32 | 32 |  | out of memory | 32 |  |" in printed(capsys, saved, "--memory")


def test_later_measurement_replaces_earlier(saved, tmp_path, capsys):
    save(tmp_path / "run.jsonl", {SMALL: {OURS: 0.25}})
    assert "| layer | 2 | 8.00x |" in printed(capsys, saved)


def test_comparison(saved, tmp_path, capsys):
    later = save(tmp_path / "later.jsonl", {SMALL: {OURS: 0.5, "bag": 2}})
    assert "| small, F=32 | 1.00 | 0.500 | 2.00x | 2.00x | 4.00x |" in printed(
        capsys, later, "--against", saved
    )


def test_plots(saved, tmp_path, capsys):
    printed(capsys, saved, "--plots", str(tmp_path / "plots"))
    plots = {path.name: path.read_text(encoding="utf-8") for path in (tmp_path / "plots").iterdir()}
    assert set(plots) == {"layer-speed-up.svg", "layer-memory.svg", "scaling.svg"}
    assert "a|b $x^$.csv" in plots["layer-speed-up.svg"]


def test_damaged_file_is_named(saved, capsys):
    with open(saved, "a") as file:
        file.write('{"case": ')
    with pytest.raises(SystemExit):
        main(["report", saved])
    assert "run.jsonl, line 11: not a benchmark result" in capsys.readouterr().err
