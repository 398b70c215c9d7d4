"""Runs labelled training scripts under `gradproof run`, each in a fork that has torch loaded.

A case is a file, or a folder with a `train.py`. `# fault: RULE` marks the lines that may be blamed;
RULE may be `any`, or `note` where a note will do.
A case in a set called `late` is guarded, and `# from step: N` gives its onset.
"""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from gradproof.trace.records import CHECK_FAILED

MARKER = re.compile(r"\s*# fault: (\S+)\s*$")
ONSET = re.compile(r"^# from step: (\d+)", re.MULTILINE)


def warm_up():
    import torch

    import gradproof.cli
    import gradproof.watcher  # noqa: F401

    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0).step()


def run_folder(folder, *options, script="train.py"):
    """The JSON report on the script in that folder."""
    from gradproof.cli import main

    warm_up()
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(120)
            os.chdir(folder)
            sys.stdout = sys.stderr = open("output.txt", "w")  # noqa: SIM115
            for stream in (1, 2):
                os.dup2(sys.stdout.fileno(), stream)
            output = ["--output-format", "json", "--output-file", "report.json"]
            main(["run", *output, *options, script])
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.waitpid(child, 0)
    report = Path(folder, "report.json")
    assert report.exists(), Path(folder, "output.txt").read_text()
    found = json.loads(report.read_text())
    assert not any(CHECK_FAILED in line for line in found["unobserved"]), found["unobserved"]
    return found


def run_text(text, *options):
    """The JSON report on a script, and the lines that it marks."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        marks = _strip_markers(Path(folder))
        return run_folder(folder, *options), marks


def run_case(case):
    with tempfile.TemporaryDirectory() as folder:
        marks = copy_case(case, Path(folder))
        options = ["--guard"] if case.parents[1].name == "late" else []
        return run_folder(folder, *options), marks


def is_on_time(report, case):
    onset = case.is_file() and ONSET.search(case.read_text())
    return not onset or any(abs(each["step"] - int(onset[1])) <= 2 for each in report["findings"])


def copy_case(case, folder):
    """Put it in `folder` without its marks, and return those."""
    folder.mkdir(exist_ok=True)
    if case.is_file():
        shutil.copy(case, folder / "train.py")
    else:
        shutil.copytree(case, folder, dirs_exist_ok=True)
    return _strip_markers(folder)


def _strip_markers(folder):
    marks = set()
    for file in folder.rglob("*.py"):
        lines = file.read_text().splitlines()
        for number, match in enumerate(map(MARKER.search, lines), 1):
            marks |= {(file.name, number, rule) for rule in (match[1].split("|") if match else ())}
        file.write_text("".join(MARKER.sub("", line) + "\n" for line in lines))
    return marks


def alarms(report):
    return [finding for finding in report["findings"] if finding["severity"] != "note"]


def outcome(report, marks):
    """ "located", "stray" or "missed" for a faulty script; "clean" or "false alarm" otherwise."""
    if not marks:
        return "clean" if report["status"] == "clean" else "false alarm"
    hits = [points_at(finding, marks) for finding in alarms(report)]
    hits += [
        True for each in report["findings"] if each["severity"] == "note" and points_at(each, marks)
    ]
    return "missed" if not any(hits) else "located" if all(hits) else "stray"


def points_at(finding, marks):
    where = finding["location"]
    lines = range(where["line"], where["end_line"] + 1)
    name = Path(where["file"]).name
    rules = ["note"] if finding["severity"] == "note" else ["note", "any", finding["rule"]]
    accepted = {(name, line, rule) for line in lines for rule in rules}
    return len(lines) <= 6 and not accepted.isdisjoint(marks)


def describe(report):
    found = [
        f"{f['severity']}[{f['rule']}] {Path(f['location']['file']).name}:{f['location']['line']}"
        f" {f['message']}"
        for f in report["findings"]
    ]
    return "; ".join([report["status"], *found]) + (report.get("internal_error") or "")
