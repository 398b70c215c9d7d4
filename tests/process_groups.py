"""Runs a labelled script on several ranks, with gloo on loopback. They are forks, for speed."""

import socket
import tempfile
from pathlib import Path

import scripts

LAUNCHER = """\
import os, runpy, sys, torch.multiprocessing

def rank_main(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}", WORLD_SIZE="{world}")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="{world}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    runpy.run_path(os.path.abspath("rank.py"), run_name="__main__")

torch.multiprocessing.start_processes(rank_main, nprocs={world}, start_method="fork")
"""


def write(folder, text, world):
    """Make `folder/train.py` start the ranks, and return the lines that the text marks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    Path(folder, "train.py").write_text(LAUNCHER.format(port=port, world=world))
    Path(folder, "rank.py").write_text(text)
    return scripts._strip_markers(Path(folder))


def run_text(text, *options, world=2):
    """The JSON report on the ranks, and the lines that the text marks."""
    with tempfile.TemporaryDirectory() as folder:
        marks = write(folder, text, world)
        return scripts.run_folder(folder, *options), marks
