"""Finding a layer's tuned sizes, and trying their recipes."""

import shutil
import zipfile

import pytest
from entries import A100, PLATFORM, entry, snapshot, stored
from recorded import GRAPHS, REPLAY
from support import ROOT

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.cache.maintenance import export_bundle
from fe_tuner.cache.nearest import nearest_recipes
from fe_tuner.cache.store import Folder
from fe_tuner.ops import rebuild
from fe_tuner.ops.family import family_of
from fe_tuner.plans.tuning import searched, stored_or_searched
from fe_tuner.program import Recipe
from fe_tuner.search.options import Options

STEM = GRAPHS["resnet_stem"]
NEAREST = Options(search="nearest", limit=1)


def layer(batch=1, size=32, filters=8, **more):
    return fe_tuner.conv((batch, 8, size, size), (filters, 8, 3, 3), **more)


def won_by(engine, graph, **fields):
    found = entry(graph, **fields)
    return found._replace(result=found.result._replace(recipe=Recipe("listed", 1, (), engine, {}, True)))


def engines(store, graph):
    return [recipe.engine for recipe in nearest_recipes(store, graph, PLATFORM)]


@pytest.mark.parametrize(
    ("one", "other", "related"),
    [
        (layer(), layer(batch=9, size=50), True),
        (layer(), layer(filters=16), False),
        (layer(), layer(stride=2), False),
        (layer(), layer(layout="nhwc"), False),
        (layer(), layer(bias=True), False),
        (layer(), fe_tuner.conv_wgrad((1, 8, 32, 32), (8, 8, 3, 3)), False),
        (fe_tuner.sdpa((1, 4, 64, 64)), fe_tuner.sdpa((3, 4, 16, 64), (3, 4, 512, 64)), True),
        (fe_tuner.sdpa((1, 4, 64, 64)), fe_tuner.sdpa((1, 4, 64, 64), (1, 2, 64, 64)), False),
        (fe_tuner.sdpa((1, 4, 64, 64)), fe_tuner.sdpa((1, 4, 64, 128)), False),
        (fe_tuner.matmul((8, 64), (64, 32)), fe_tuner.matmul((800, 64), (64, 32)), True),
        (fe_tuner.matmul((8, 64), (64, 32)), fe_tuner.matmul((8, 64), (64, 16)), False),
    ],
)
def test_a_family_is_one_layer_at_any_batch_size_or_length(one, other, related):
    assert (family_of(one.problem)[0] == family_of(other.problem)[0]) == related


def test_the_nearest_distinct_recipes_of_this_platform_come_first(cache, tmp_path):
    sizes = [won_by(size // 2, layer(size=size)) for size in (8, 30, 31, 40, 64, 500)]
    strangers = [won_by(1, layer(size=33), gpu=A100), won_by(2, layer(filters=16)), won_by(3, layer())]
    store = stored(cache, *sizes, *strangers)
    export_bundle(store, tmp_path / "plans.zip")
    assert engines(store, layer()) == engines(open_store(tmp_path / "plans.zip"), layer()) == [15, 20, 32, 4]


def test_only_the_familys_entries_are_read_and_a_new_one_is_seen(cache, monkeypatch):
    store = stored(cache, won_by(1, layer(size=64)), *(entry(layer(filters=n)) for n in range(9, 60)))
    assert engines(store, layer()) == [1]
    stored(cache, won_by(2, layer(size=33)))
    keys, read = set(), Folder.read
    monkeypatch.setattr(Folder, "read", lambda own, path, *most: keys.add(path.split("/")[1]) or read(own, path, *most))
    assert engines(store, layer()) == [2, 1] and keys == {layer(size=64).key, layer(size=33).key}


@pytest.mark.parametrize("damage", ["removed", "garbage", "unwritable"])
def test_the_index_is_made_again_from_the_entries(damage, cache):
    store = stored(cache, won_by(1, layer(size=64)))
    store.index()
    [file] = (cache / "index").iterdir()
    file.write_bytes(b"\xff\n\0")
    if damage != "garbage":
        shutil.rmtree(cache / "index")
    if damage == "unwritable":
        (cache / "index").touch()
    assert engines(store, layer()) == [1]


def test_the_entries_of_format_1_are_neighbours():
    bundle = ROOT / "tests" / "format_1" / "bundle.zip"
    assert b"index" not in zipfile.ZipFile(bundle).read("bundle.json")
    [old] = [each for each in open_store(bundle).entries() if each.name == "form"]
    graph = rebuild(old.problem)
    larger = getattr(fe_tuner, graph.op)(**graph.arguments | {"x": (7, *graph.image_shape[1:])})
    assert nearest_recipes(open_store(bundle), larger, old.platform) == [old.result.recipe]


@pytest.fixture
def deep_neighbour(cache):
    """The stem's deep winner, stored as if it had been found at another batch size."""
    options = Options(search="deep").applied_to(STEM)
    deep = searched(STEM, options, PLATFORM, lambda: REPLAY.open_bench(STEM, options))
    stored(cache, deep._replace(problem=fe_tuner.conv(**STEM.arguments | {"x": (5, *STEM.image_shape[1:])}).problem))
    return deep.result


def tuned(location, options, opened=None):
    def opener(where):
        def open_bench():
            (opened if opened is not None else []).append(where)
            return REPLAY.open_bench(STEM, options)

        return open_bench

    return stored_or_searched(STEM, options, PLATFORM, opener("here"), open_store(location), "", opener("worker"))


def test_a_light_search_tries_the_neighbours_winner_next_to_the_first_guess(deep_neighbour, cache):
    opened = []
    result = tuned(cache, Options(limit=2), opened).entry.result
    assert [trial.candidate for trial in result.trials] == [result.first_guess, str(deep_neighbour.program)]
    assert result.program == deep_neighbour.program and result.recipe == deep_neighbour.recipe
    assert not result.recipe.listed and opened == ["worker"]


def test_a_borrowed_form_keeps_to_the_restrictions(deep_neighbour, cache):
    assert not tuned(cache, NEAREST._replace(forms=False)).entry.result.program.form


def test_nearest_is_stored_as_a_light_search_and_leaves_a_bundle_alone(deep_neighbour, cache, tmp_path, caplog):
    export_bundle(open_store(cache), tmp_path / "plans.zip")
    before = snapshot(tmp_path)
    from_bundle = tuned(tmp_path / "plans.zip", NEAREST)
    assert from_bundle.entry.result.program == deep_neighbour.program
    assert not from_bundle.stored and snapshot(tmp_path) == before and not caplog.text
    assert [tuned(cache, options).fresh for options in (NEAREST, NEAREST, Options())] == [True, False, True]


def test_nearest_with_no_neighbour_checks_the_first_guess_in_this_process(cache):
    opened = []
    result = tuned(cache, NEAREST, opened).entry.result
    assert [trial.candidate for trial in result.trials] == [result.first_guess] and opened == ["here"]
