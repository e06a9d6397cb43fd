"""Exporting, importing and reading bundles."""

import json
import os
import random
import struct
import warnings
import zipfile

import pytest
from entries import (
    A100,
    GRAPH,
    H100,
    PLATFORM,
    cli,
    cli_json,
    entry,
    names,
    numbered,
    snapshot,
    stored,
    together,
    workload_of,
)

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.cache.bundle import LARGEST_BUNDLE_BYTES
from fe_tuner.cache.choose import look_up
from fe_tuner.cache.entry import LARGEST_ENTRY_BYTES, Comparison
from fe_tuner.cache.store import entry_path
from fe_tuner.search.options import Restrictions

ALL = ["on a100", "on h100", "other"]


@pytest.fixture
def bundle(tmp_path):
    plans = entry(name="on h100"), entry(name="on a100", gpu=A100), entry(numbered(0), name="other")
    stored(tmp_path / "source", *plans, entry(name="replayed", kind="replay"))
    cli("cache", "export", tmp_path / "plans.zip", "--cache", tmp_path / "source")
    return tmp_path / "plans.zip"


def test_a_bundle_serves_each_of_its_gpus_in_place(bundle):
    store = open_store(bundle)
    served = [look_up(store, GRAPH, PLATFORM._replace(gpu=gpu), Restrictions()).name for gpu in (H100, A100)]
    assert served == ["on h100", "on a100"] and names(bundle) == ALL
    assert cli_json("cache", "verify", "--cache", bundle) == {"sound": 3, "faults": []}


def test_a_bundle_is_read_only(bundle, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(fe_tuner.CacheError, match="read-only"):
        stored(bundle, entry())
    assert "read-only" in cli("cache", "prune", "--all", "--cache", bundle, status=2).stderr
    assert "read-only" in cli("cache", "import", bundle, "--cache", bundle, status=2).stderr
    assert "read-only" in cli("tune", "--replay", "--cache", bundle, status=1).stderr
    assert snapshot(tmp_path) == before


def test_import_merges_and_mends(bundle, cache, tmp_path):
    stored(cache, entry(name="mine"))
    assert cli_json("cache", "import", bundle) == {"added": 3, "already_present": 0}
    next(cache.rglob(f"{numbered(0).key}/*")).write_bytes(b"damaged")
    assert cli_json("cache", "import", bundle) == {"added": 1, "already_present": 2}
    assert cli_json("cache", "import", tmp_path / "source") == {"added": 1, "already_present": 3}
    assert names(cache) == ["mine", *ALL, "replayed"]


def test_equal_entries_give_equal_bytes(bundle, tmp_path):
    cli("cache", "import", bundle)
    cli("cache", "export", tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == bundle.read_bytes()


def test_an_entry_that_has_gained_comparisons_is_listed_and_exported_once(cache, tmp_path):
    one, other = Comparison("one", 1.0, 2.0), Comparison("other", 1.0, 2.0)
    copies = [entry(comparisons=each) for each in ((), (one,), (one, other))]
    stored(cache, *copies, again := entry(created=1.0), apart := entry(comparisons=(other._replace(peer="third"),)))
    cli("cache", "export", tmp_path / "plans.zip")
    assert {each.encode() for each in open_store(tmp_path / "plans.zip").entries()} == {
        each.encode() for each in (copies[-1], again, apart)
    }
    assert len(cli_json("cache", "list")) == len(cli_json("cache", "show", GRAPH.key)) == 3


def test_export_chooses_by_gpu_and_workload(bundle, tmp_path):
    export = ("cache", "export", bundle, "--cache", tmp_path / "source")
    workload = workload_of(tmp_path / "w.json", a=GRAPH)
    assert names(bundle) == ALL
    assert cli_json(*export, "--gpu", "a100")["entries"] == 1 and names(bundle) == ["on a100"]
    assert cli_json(*export, "--workload", workload)["entries"] == 2 and names(bundle) == ["on a100", "on h100"]
    before = snapshot(tmp_path)
    assert "no plan to export for A10" in cli(*export, "--gpu", "H100", "--gpu", "A10", status=2).stderr
    assert snapshot(tmp_path) == before


def test_export_replaces_only_a_bundle_or_an_empty_file(bundle, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "empty").touch()
    for name in ("notes", "source", "notes/plans.zip", "n" * 300):
        cli("cache", "export", tmp_path / name, "--cache", bundle, status=2)
    cli("cache", "export", tmp_path / "empty", "--cache", bundle)
    assert (tmp_path / "notes").read_text() == "mine" and names(tmp_path / "empty") == ALL


def assert_refused(bad, good, message):
    before = snapshot(bad.parent)
    assert message in cli_json("cache", "import", good, bad, status=2)["error"]
    assert snapshot(bad.parent) == before


DATA = entry().encode()
PATH = entry_path(GRAPH.key, DATA)


def zipped(path, members, manifest=None):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, warnings.catch_warnings(action="ignore"):
        for name, data in members:
            archive.writestr(name, data)
        archive.writestr("bundle.json", json.dumps(manifest or {"format": 1, "entries": len(members)}))
    return path


@pytest.mark.parametrize("name", ["../escaped", "{folder}/escaped", f"../{PATH}", f"{PATH}/../../../../x", f"{PATH}\n"])
def test_a_path_that_leaves_the_folder_is_refused(bundle, tmp_path, name):
    bad = zipped(tmp_path / "bad.zip", [(PATH, DATA), (name.format(folder=tmp_path), DATA)])
    assert_refused(bad, bundle, "is not the path of an entry")


@pytest.mark.parametrize(
    ("members", "manifest", "message"),
    [
        ([(PATH, DATA[:-5])], None, "checksum does not match"),
        ([(entry_path(numbered(0).key, DATA), DATA)], None, "another graph's key"),
        ([(PATH, DATA)] * 2, None, "should hold 2 entries"),
        ([(PATH, DATA)], {"format": 1, "entries": 2}, "should hold 2 entries"),
        ([(PATH, DATA)], {"format": 99}, "has format 99"),
        ([(PATH, DATA)], [1], "is not a bundle"),
    ],
)
def test_wrong_contents_are_refused(bundle, tmp_path, members, manifest, message):
    assert_refused(zipped(tmp_path / "bad.zip", members, manifest), bundle, message)


def test_a_cut_or_oversized_file_is_refused(bundle, tmp_path):
    bad = zipped(tmp_path / "bad.zip", [(PATH, DATA)])
    for size, message in ((500, "is damaged"), (0, "is damaged"), (LARGEST_BUNDLE_BYTES + 1, "over the limit")):
        os.truncate(bad, size)
        assert message in cli_json("cache", "import", bundle, bad, status=2)["error"]
    bad.unlink()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("count", "size", "message"),
    [(1, LARGEST_ENTRY_BYTES + 1, "limit of 64 MiB"), (65, LARGEST_ENTRY_BYTES, "unpacked"), (1, 10, "is damaged")],
)
def test_the_unpacked_size_is_bounded_whatever_the_index_says(bundle, tmp_path, count, size, message):
    bad = zipped(tmp_path / "bad.zip", [(entry_path(GRAPH.key, bytes([n])), DATA) for n in range(count)])
    data, record = bytearray(bad.read_bytes()), 0
    for _ in range(count):
        record = data.index(b"PK\x01\x02", record + 1)
        struct.pack_into("<I", data, record + 24, size)
    bad.write_bytes(data)
    assert_refused(bad, bundle, message)


def test_random_damage_never_gives_a_wrong_entry_or_a_traceback(bundle, tmp_path):
    sound, data, rng, refusals = open_store(bundle).entries(), bundle.read_bytes(), random.Random(0), 0
    for attempt in range(400):
        damaged = bytearray(data)
        damaged[rng.choice([rng.randrange(len(data)), -rng.randrange(1, 550)])] = rng.randrange(256)
        (path := tmp_path / f"{attempt}.zip").write_bytes(damaged)
        try:
            assert all(each in sound for each in open_store(path).entries())
        except fe_tuner.CacheError:
            refusals += 1
    assert refusals > 10


def test_forked_processes_read_one_bundle_at_once(cache, tmp_path):
    stored(cache, *(entry(numbered(number)) for number in range(50)))  # more than a file's buffer holds
    cli("cache", "export", bundle := tmp_path / "plans.zip")
    code = """
        import os
        def read():
            return all(len(open_store(sys.argv[1]).entries()) == 50 for _ in range(20))
        open_store(sys.argv[1])
        for _ in range(4):
            if not os.fork():
                os._exit(0 if read() else 1)
        print([os.wait()[1] for _ in range(4)])
    """
    assert together(1, code, bundle) == ["[0, 0, 0, 0]"]
