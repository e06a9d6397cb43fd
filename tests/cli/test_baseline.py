"""Whose first guess a speed-up is over, in a result, in the commands and in a plan's text."""

import csv
from types import SimpleNamespace

import pytest
from entries import GRAPH, H100, cli, cli_json, entry, numbered, stored, workload_of
from report_entries import changed
from support import ROOT

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.candidates import attention, norms
from fe_tuner.candidates.forms.exact_product import exact_program
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.plans.plan import GraphPlan, Plan
from fe_tuner.program import CudnnStep, Program
from fe_tuner.search.options import Restrictions

RELEASE = ROOT / "tests/release_fd2df08/bundle.zip"
HEADS = (2, 4, 256, 64)
OWN = norms.first_guess(fe_tuner.group_norm((2, 64, 16, 16), groups=8), H100)


@pytest.mark.parametrize(
    ("program", "baseline"),
    [
        (Program.plain(GRAPH, CudnnStep.of(45, {"STAGES": 4})), "cuDNN"),
        (Program.plain(fe_tuner.sdpa_backward(HEADS, lengths=True), CudnnStep(6)), "cuDNN"),
        (split_program(fe_tuner.matmul((64, 64), (64, 64), epilogue="sin(y)")), "cuDNN"),
        (OWN, "fe_tuner"),
        (attention.SOURCE.first_guess(fe_tuner.sdpa(HEADS, dtype="float32"), H100, Restrictions()), "fe_tuner"),
        (attention.SOURCE.last_resort(fe_tuner.sdpa_backward(HEADS), H100, Restrictions()), "fe_tuner"),
        (exact_program(fe_tuner.matmul((64, 64), (64, 64), dtype="float32")), "fe_tuner"),
    ],
    ids=str,
)
def test_a_result_knows_whose_its_first_guess_is(program, baseline):
    assert program and changed(entry(), first_guess=str(program)).result.baseline == baseline


@pytest.mark.parametrize(("name", "baseline"), [("norm", "fe_tuner"), ("padded", "cuDNN")])
def test_an_earlier_releases_entry_names_its_baseline(name, baseline):
    assert f"us; {baseline}'s first guess" in cli("cache", "show", name, "--cache", RELEASE).stdout
    assert {row["name"]: row["baseline"] for row in cli_json("cache", "list", "--cache", RELEASE)}[name] == baseline
    (found,) = (each for each in open_store(RELEASE).entries() if each.name == name)
    plan, executable = object.__new__(GraphPlan), SimpleNamespace(device=found, workspace_bytes=0)  # it never runs
    Plan.__init__(plan, found, found.result.program, executable, "cache", found)
    assert f"x {baseline}'s first guess; " in repr(plan)


def test_tune_marks_a_speed_up_over_our_own_kernel_and_leaves_it_out_of_the_mean(cache, tmp_path):
    conv = changed(entry(kind="replay"), time_us=10.0, default_time_us=20.0)
    own = changed(entry(numbered(0), kind="replay"), time_us=10.0, default_time_us=80.0, first_guess=str(OWN))
    stored(cache, conv, own)
    both = workload_of(tmp_path / "both.json", conv=GRAPH, own=numbered(0))
    text = cli("tune", both, "--replay", "--csv", tmp_path / "r.csv").stdout
    assert " 2.00x " in text and " *8.00x " in text
    assert text.splitlines()[-2:] == [
        "Speed-up over cuDNN's first guess, geometric mean: 2.00x",
        "* Over fe_tuner's first guess, as cuDNN gave no working plan: 1 result, left out of that mean",
    ]
    rows = csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines())
    assert [(row["speedup"], row["baseline"]) for row in rows] == [("2.0", "cuDNN"), ("8.0", "fe_tuner")]
    assert "mean" not in cli("tune", workload_of(tmp_path / "own.json", own=numbered(0)), "--replay").stdout
