"""Runs labelled training scripts under `gradproof run`, each in a fork that has torch loaded.

A case is a file, or a folder with a `train.py`. `# fault: RULE` marks the lines that may be blamed;
RULE may be `any`, or `note` where a note will do.
Each set has its `OPTIONS`, and `# from step: N` gives its onset.
A script that needs no options runs once, and is then replayed from its trace (see traces.py).
"""

import functools
import gc
import importlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import traces

from gradproof.analysis import causes
from gradproof.trace.records import CHECK_FAILED

MARKER = re.compile(r"\s*# fault: (\S+)\s*$")
ONSET = re.compile(r"^# from step: (\d+)", re.MULTILINE)
OPTIONS = {"late": ["--guard"], "misuse": ["--guard"], "learning": ["--trials"]}  # by set


@functools.cache
def warm_up():
    import torch

    import gradproof.cli.running
    import gradproof.runner.inside.main
    import gradproof.runner.inside.observers

    for part in ("measure", "section", "edits"):
        gradproof.plugins.modules(part)

    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0).step()
    if sys.platform == "linux":
        importlib.import_module("gradproof.runner.files.syscalls").is_available()
    gc.freeze()  # or each fork would copy all that its first collection looks at


def run_folder(folder, *options, script="train.py", stored=None):
    """The JSON report on the script in that folder. Its trace goes into the file `stored`."""
    warm_up()
    child = os.fork()
    if child == 0:
        try:
            if stored is not None:
                _store_first_trace(stored)
            _run(folder, [*options, script])
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.waitpid(child, 0)
    file = Path(folder, "report.json")
    assert file.exists(), Path(folder, "output.txt").read_text()
    return _whole(json.loads(file.read_text()))


@functools.cache
def _small_process():
    """A fork costs in proportion to its parent, and that of the tests has loaded every library."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, multiprocessing.set_start_method, (None, True))


def _run_apart(*arguments, **options):
    """`run_folder`, for a caller that has patched nothing."""
    return _small_process().submit(run_folder, *arguments, **options).result()


def _whole(report):
    assert not any(CHECK_FAILED in line for line in report["unobserved"]), report["unobserved"]
    return report


def _run(folder, arguments):
    from gradproof.cli import main

    signal.alarm(120)
    os.chdir(folder)
    sys.stdout = sys.stderr = open("output.txt", "w")  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(sys.stdout.fileno(), stream)
    main(["run", "--output-format", "json", "--output-file", "report.json", *arguments])


def _store_first_trace(stored):
    choose = causes.choose

    def store_and_choose(analysis, *arguments):
        if not stored.exists():
            stored.write_bytes(traces.dumps(analysis.trace))
        return choose(analysis, *arguments)

    causes.choose = store_and_choose


def _replay_or_run(folder, name, marks):
    """A trace is kept only if it gives the very report that the command gave."""
    entry = traces.entry_for(folder)
    if entry.exists():
        return _whole(traces.as_json(traces.replay(traces.read(entry)[-1])))
    report = _run_apart(folder, stored=(stored := folder / "trace.pickle"))
    if stored.exists():
        again = traces.as_json(traces.replay(content := stored.read_bytes()))
        if all(again[key] == report[key] for key in report.keys() - {"root", "script_error"}):
            traces.keep(entry, name, marks, content)
    return report


def run_text(text, *options):
    """The JSON report on a script, and the lines that it marks."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        marks = _strip_markers(Path(folder))
        if options:
            return _run_apart(folder, *options), marks
        return _replay_or_run(Path(folder), os.environ.get("PYTEST_CURRENT_TEST", ""), marks), marks


def run_case(case):
    with tempfile.TemporaryDirectory() as folder:
        marks = copy_case(case, Path(folder))
        if options := OPTIONS.get(case.parents[1].name):
            return _run_apart(folder, *options), marks
        return _replay_or_run(Path(folder), "/".join(case.parts[-3:]), marks), marks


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
