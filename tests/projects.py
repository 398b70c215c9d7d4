"""A user's folder with a training script in it, for tests of `gradproof run` as a whole."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
from shell import forked, fresh

PRELUDE = """\
import os, sys, threading, time, torch
torch.manual_seed(0)
body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)

def step(cut=False):
    optimizer.zero_grad()
    hidden = body(torch.randn(8, 4))
    head(hidden.data if cut else hidden).square().mean().backward()
    optimizer.step()

def train(steps=10**9, cut=False):
    for _ in range(steps):
        step(cut)

"""
CUT_LINE = 9
TO_FILE = ("-o", "report.json")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(ranks=2, launcher="torch.distributed.run"):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", launcher, "--nproc-per-node", str(ranks), *address]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.module = "gradproof"

    def __truediv__(self, name):
        return self.folder / name

    def write(self, files):
        for name, text in files.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_text(text)

    def script(self, code):
        self.write({"train.py": PRELUDE + textwrap.dedent(code)})

    def run(self, code, *flags):
        """Run the prelude and `code`, in a fork that has torch loaded."""
        self.script(code)
        return forked(self.module, "run", *TO_FILE, *flags, "train.py", cwd=self.folder)

    def command(self, *words, **environment):
        """Run `gradproof run` as a user does, in a new process."""
        return fresh("-m", "gradproof", "run", *TO_FILE, *words, cwd=self.folder, **environment)

    def start(self, *words, **environment):
        command = [sys.executable, "-m", "gradproof", "run", *TO_FILE, *words]
        environment = os.environ | environment
        return subprocess.Popen(
            command, cwd=self.folder, env=environment, start_new_session=True, preexec_fn=_heed_keys
        )

    def wait_for(self, name):
        deadline = time.monotonic() + 120
        while not (self / name).exists():
            assert time.monotonic() < deadline, f"{name} never came"
            time.sleep(0.02)

    @property
    def report(self):
        return json.loads((self / "report.json").read_text())

    @property
    def findings(self):
        """The rule, the line and the ranks of each error and warning."""
        alarms = [f for f in self.report["findings"] if f["severity"] != "note"]
        return [(f["rule"], f["location"]["line"], f["ranks"]) for f in alarms]

    def contents(self):
        """Everything about the user's files that a run must not change."""
        ours = (".gradproof", "report.json", "train.py", "__pycache__")
        return {
            str(name): _state(self / name)
            for name in (path.relative_to(self.folder) for path in self.folder.rglob("*"))
            if name.parts[0] not in ours
        }

    def processes(self):
        """Those that still work in this folder."""
        everyone = psutil.process_iter(["cwd", "cmdline"])
        return [p.info["cmdline"] for p in everyone if p.info["cwd"] == str(self.folder)]


def _heed_keys():
    """A shell starts a background job, such as these tests, with Ctrl-C and Ctrl-\\ ignored."""
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def _state(path):
    status = path.lstat()
    if path.is_symlink():
        return "link", os.readlink(path)
    if path.is_dir():
        return "folder", status.st_mode
    return path.read_bytes(), status.st_mode, status.st_mtime_ns
