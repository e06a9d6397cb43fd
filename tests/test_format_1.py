"""What a real GPU stored in format 1 must open in every later version. Never rewrite these files."""

import shutil

from entries import cli_json, snapshot
from support import ROOT

from fe_tuner.cache import open_store
from fe_tuner.cache.choose import look_up
from fe_tuner.ops import rebuild
from fe_tuner.workload.reader import read_workloads

KEPT = ROOT / "tests" / "format_1"
ITEMS = {item.name: item for item in read_workloads([KEPT / "workload.yaml"])}


def served(location, name):
    store, item = open_store(location), ITEMS[name]
    [stored] = store.entries(item.graph.key)
    assert look_up(store, item.graph, stored.platform, item.options.restrictions) == stored
    assert rebuild(stored.problem) == item.graph and stored.platform.software.cudnn == "9.19.0"
    assert len(stored.result.built.blobs) == len(stored.result.program.steps) and all(stored.result.built.blobs)
    assert str(stored.result.program) in [trial.candidate for trial in stored.result.trials]
    return stored


def test_the_entry():
    assert served(KEPT / "cache", "plain") == served(KEPT / "bundle.zip", "plain")


def test_the_bundle_with_a_form_and_a_kernel():
    form, lengths = (served(KEPT / "bundle.zip", name).result.program for name in ("form", "lengths"))
    assert form.form and form.temporaries and form.cudnn_step.graph.op == "conv"
    assert [kernel.name for kernel in lengths.kernels] == ["settle_padding"]


def test_the_bundle_merges_into_the_cache_and_leaves_its_entry_alone(cache):
    shutil.copytree(KEPT / "cache", cache)
    before = snapshot(cache)
    assert cli_json("cache", "import", KEPT / "bundle.zip") == {"added": 2, "already_present": 1}
    assert before.items() <= snapshot(cache).items()
