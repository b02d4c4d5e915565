"""Long work says where it is, to a terminal or a log, and only when asked."""

import io
import re
import sys
import time

import pytest

import fastfagcn as ff
from fastfagcn import progress
from fastfagcn.cli import main
from fastfagcn.data import save_dataset
from fastfagcn.data.generate import heterophilous_dataset


class Stream(io.StringIO):
    def __init__(self, is_terminal=False):
        super().__init__()
        self.isatty = lambda: is_terminal

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.001)


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.002)
    monkeypatch.setattr(progress, "TERMINAL_SECONDS", 0.002)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_stages_show_while_the_work_is_stuck_in_one_call(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    with pytest.raises(KeyboardInterrupt), ff.show_progress(), progress.stage("outer"):
        for number in progress.counted(range(5), "inner", "things"):
            stream.wait_for(f"inner: {number}/5 things")
            if number == 3:
                raise KeyboardInterrupt
    text = stream.getvalue()
    if is_terminal:
        assert "\router [00:" in text and re.search(r"\r +\r$", text), "the lines should be wiped at the end"
    else:
        assert re.search(r"^outer \[\S+\] > inner: 2/5 things \[\S+\]$", text, re.MULTILINE)
        assert "\r" not in text and "\x1b" not in text


def test_the_commands_report_each_long_step(tmp_path, monkeypatch):
    class Logged(progress.Stage):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            seen.append((progress._shown.get(None) is not None, self))

    seen = []
    monkeypatch.chdir(tmp_path)
    save_dataset(heterophilous_dataset(100), "data")
    monkeypatch.setattr(progress, "Stage", Logged)
    for command, expected in {
        "train data --model gcn --batch-size 20 --epochs 2 --out run": [
            "reading 'data'",
            "measuring the features: 1/1 blocks",
            "listing the neighbours: 1/1 blocks",
            r"run 0: 2/2 epochs .*, loss \S+, best val \S+%",
            "epoch: 3/3 batches",
            "validating",
            "layer 2 of 2: 1/1 blocks",
            "testing",
        ],
        "predict run --out p.csv": ["predicting", "embedding: 5/5", "layer 1 of 2: 5/5", "writing 'p.csv'"],
        "train data --epochs 1": [
            "preparing the features",
            "preparing the graph",
            "trial of fagcn: 1/1 epochs",
        ],
    }.items():
        seen.clear()
        assert main(command.split()) == 0
        shown = "\n".join(str(stage) for is_shown, stage in seen if is_shown)
        assert [pattern for pattern in expected if not re.search(pattern, shown)] == [], shown


def test_the_library_is_silent_unless_asked(tmp_path, capfd):
    data = heterophilous_dataset(100)
    ff.train(data, batch_size=20, epochs=2, out=tmp_path)
    ff.predict(tmp_path, data)
    assert capfd.readouterr() == ("", "")
