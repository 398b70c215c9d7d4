"""The labelled scripts: faults are located, correct ones are clean, and nothing changes."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import scripts
import torch

import gradproof
from gradproof.report import Course, json_file
from gradproof.report.course import tracks

CORPUS = Path(__file__).parents[1] / "corpus"
# docs/detection.md says why.
MISSED = {
    "topk_indices_select_tokens",
    "jet_classifier",
    "deep_mlp_hundredth_std",
    "evaluation_leaves_mode",
    "hypernet_loads_target",
    "kernel_noise_fill",
    "digits_vae_normal",
    "baseline_attached_in_policy_loss",
    # Written without sight of the rules: found at a line that is not marked,
    *("amp_house_prices", "lora_adapter", "warmup_ramp", "lars_ranker"),
    *("staged_bandit", "threshold_sparsity"),
    *("mask_refiner", "stateful_lstm"),
    # given only a note, or not found.
    *("attention_weights_detached", "hard_gate_cancels_its_soft_part", "stepwise_cell_state"),
    *(
        "frozen_image_features_masked",
        "saliency_report",
        "gan_critic_probe",
        "sparse_dictionary",
        "tied_bigram",
    ),
}
QUICK_TRIALS = {
    *(f"learning/faulty/{name}.py" for name in ("house_prices_in_dollars", "sgd_momentum_one")),
    *(f"learning/healthy/{name}.py" for name in ("long_warm_up", "rate_range_test_then_training")),
}
if torch.__version__ >= "2.14":  # `clamp` passes no gradient at its bounds, so there is no NaN
    MISSED |= {"bond_angle_clamped", "gaze_directions"}


def cases(pattern):
    names = sorted(path.relative_to(CORPUS).as_posix() for path in CORPUS.glob(pattern))
    found = [CORPUS / name for name in names if "__pycache__" not in name]
    return [pytest.param(case, id=name_of(case), marks=marks_of(case)) for case in found]


def name_of(case):
    return case.relative_to(CORPUS).as_posix()


def marks_of(case):
    is_missed = case.parent.name == "faulty" and case.stem in MISSED
    is_slow = case.parents[1].name == "learning" and name_of(case) not in QUICK_TRIALS
    return [pytest.mark.xfail(strict=True)] * is_missed + [pytest.mark.slow] * is_slow


@pytest.mark.parametrize("case", cases("*/[fh]*/*"))
def test_the_verdict(case):
    report, marks = scripts.run_case(case)
    expected = "located" if case.parent.name == "faulty" else "clean"
    assert scripts.outcome(report, marks) == expected, scripts.describe(report)
    assert expected != "located" or scripts.is_on_time(report, case), report["findings"]
    if report["verdict"] == "ok":
        assert contradictions(report) == []


def contradictions(report):
    """What the tables would show above an "ok", and should not."""
    course = json_file.decode(Course, report["course"]) if report["course"] else None
    found = [track.label for track in tracks(course, 99) if track.trends] if course else []
    found += [term["location"]["source"] for term in report["terms"] if not term["modules"]]
    return found + [each["name"] for each in report["parameters"] if each["state"] == "starved"]


def final_state(script):
    """Every weight and gradient that the script leaves behind, and the random states."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    tensors = []
    for value in runpy.run_path(str(script), run_name="__main__").values():
        if isinstance(value, torch.nn.Module):
            tensors += [*value.state_dict().values(), *(p.grad for p in value.parameters())]
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
    tensors += [torch.get_rng_state(), torch.tensor([random.random(), np.random.rand()])]
    dense = (t.detach().to_dense() for t in tensors if t is not None)
    return [t.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes() for t in dense]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("context", "case"),
    [
        pytest.param(context, case, id=f"{context.__name__}-{case.stem}")
        for context, sets in ((gradproof.watch, "starter varied"), (gradproof.guard, "varied late"))
        for name in sets.split()
        for case in sorted(CORPUS.glob(f"{name}/healthy/*.py"))
    ],
)
def test_watching_changes_no_bit(context, case):
    with torch.enable_grad():
        plain = final_state(case)
    with torch.enable_grad(), context() as watched:
        assert final_state(case) == plain
    assert watched.report.status == "clean", watched.report
