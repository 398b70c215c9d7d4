"""The programs in examples/ learn what they claim to, and the checker finds nothing in them."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradproof

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))

CONLLU = """\
# text = Zoë's here
1-2\tZoë's\t_\t_\t_\t_\t_\t_\t_\t_
1\tZoë\tZoë\tPROPN\t_\t_\t3\tnsubj\t_\t_
2\t's\tbe\tAUX\t_\t_\t3\tcop\t_\t_
2.1\tright\t_\tX\t_\t_\t_\t_\t_\t_
3\there\there\t{tag}\t_\t_\t0\troot\t_\t_

"""


@pytest.fixture
def run(monkeypatch, capsys):
    """Run an example in this process, and return the figures that it prints, by label."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        printed = re.findall(r"^(.+): (\d[\d.e+-]*)", capsys.readouterr().out, re.MULTILINE)
        return {label: float(figure) for label, figure in printed}

    return run


def test_fusion_keeps_the_tokens_that_the_usual_test_drops(run):
    figures = run("fuse_embeddings.py")
    assert figures["tokens fused"] == figures["real tokens"]
    assert figures["tokens that max(v) > 0 would keep"] < figures["real tokens"]
    assert figures["final loss"] < 0.001


def test_the_tagger_learns_its_sample(run):
    assert run("tagger.py")["test accuracy"] > 0.8


def test_the_tagger_reads_conllu(run, tmp_path):
    train, test = tmp_path / "train.conllu", tmp_path / "test.conllu"
    train.write_text(CONLLU.format(tag="ADV"), encoding="utf-8")
    test.write_text(CONLLU.format(tag="UNSEEN"), encoding="utf-8-sig")
    # Three words: the range and the empty node aren't counted, and an unseen tag counts as wrong.
    assert run("tagger.py", train, test, "--epochs", 30)["test accuracy"] == 0.667


def test_the_tagger_explains_a_missing_file(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("tagger.py", tmp_path / "nowhere.conllu", tmp_path / "nowhere.conllu")
    assert "nowhere.conllu" in capsys.readouterr().err


def test_the_generator_learns_through_the_frozen_critic(run):
    figures = run("generator_and_critic.py")
    assert figures["alternations before"] < 3.5
    assert figures["alternations after"] > 7


def test_the_chosen_rows_learn(run):
    figures = run("chosen_rows.py")
    assert figures["final loss"] < figures["first loss"] / 5


def test_the_diagonal_blocks_learn_and_match_the_loop(run):
    figures = run("diagonal_blocks.py")
    assert figures["final loss"] < figures["first loss"] / 100
    assert figures["difference from the loop in float64"] < 1e-12


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_clean_when_watched(example, run):
    with gradproof.watch() as watched:
        run(example.name, *(["--epochs", 3] if example.name == "tagger.py" else []))
    assert watched.report.status == "clean", watched.report


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_clean_under_gradproof_run(example):
    # The generator starts training only once the critic has finished, so watch all of that one.
    steps = "1000" if "critic" in example.name else "10"
    command = ["gradproof", "run", "--steps", steps, "--output-format", "json", example]
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["status"] == "clean"


@pytest.mark.slow
def test_the_benchmark_runs_and_its_peers_agree(tmp_path):
    text = tmp_path / "text.conllu"
    text.write_text(CONLLU.format(tag="ADV") * 3, encoding="utf-8")
    command = [sys.executable, ROOT / "benchmarks" / "ops.py", "--rounds", "1", "--conllu", text]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("| `CharWordEmbedding` |"), done.stderr


SYMPTOMS = re.findall(r"^\$ (.*?)\n(.*?)^```", (ROOT / "docs/symptoms.md").read_text(), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "shown"), SYMPTOMS, ids=[command for command, _ in SYMPTOMS])
def test_the_page_of_symptoms_shows_real_output(command, shown, tmp_path):
    def without_figures(text):
        return {re.sub(r"\d+\.\d+|\de-\d+|[▁-█]+", "", line) for line in text.splitlines()}

    folder = shutil.copytree(ROOT / "examples/symptoms", tmp_path / "symptoms")
    words = [sys.executable, "-m", *shlex.split(command)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert without_figures(shown) <= without_figures(done.stdout)
