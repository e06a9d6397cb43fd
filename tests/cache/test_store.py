"""The cache folder under many writers, kills and damage, and the choice among its entries."""

import json
import os
import random
import signal
import stat
import time

import pytest
from entries import A100, GRAPH, OLD_SOFTWARE, PLATFORM, REPLAY, children, entry, names, numbered, stored, together
from gpu.random_graphs import case
from hypothesis import given
from hypothesis import strategies as st

import fe_tuner
from fe_tuner.batch.stale import stale_work
from fe_tuner.cache import open_store
from fe_tuner.cache.choose import Miss, look_up
from fe_tuner.cache.entry import LARGEST_ENTRY_BYTES, Comparison, decode
from fe_tuner.cache.index import members
from fe_tuner.ops.family import family_of
from fe_tuner.plans import tuning
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Options, Restrictions

ANYTHING = Restrictions()


def tune(cache, **settings):
    options = Options(**settings)
    bench = REPLAY.open_bench(GRAPH, options)
    return tuning.stored_or_searched(GRAPH, options, REPLAY.platform, lambda: bench, open_store(cache))


def test_where_the_cache_lives(tmp_path, monkeypatch, cache):
    assert open_store(None).location == cache
    monkeypatch.delenv("FE_TUNER_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert open_store(None).location == tmp_path / "xdg/fe_tuner"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert open_store(None).location == tmp_path / ".cache/fe_tuner"
    assert open_store("~/plans").location == tmp_path / "plans"
    for wrong in ("", 3, "a\0b"):
        with pytest.raises(fe_tuner.ArgumentError, match="cache must be the path"):
            open_store(wrong)


def test_an_entry_comes_back_as_it_was_stored(cache):
    assert stored(cache, entry(), entry(), entry(numbered(0))).entries(GRAPH.key) == [entry()]


@pytest.mark.parametrize("text", ["", ', "trials": [', '], "comparisons": ', '\\"}], '])
def test_trials_come_back_whatever_their_text(text):
    trials = (Trial(text, "build", text), Trial("engine 1", "ok", time_us=2.0))[: len(text)]
    written = entry(name=text, comparisons=(Comparison(text, 1.0, 2.0),))
    written = written._replace(result=written.result._replace(trials=trials))
    read = decode(written.encode())
    assert read == written and tuple(read.result.trials) == trials and read.encode() == written.encode()


def test_eight_writers_lose_nothing(cache, caplog):
    code = "for step in range(10): stored(None, entry(numbered(step % 3), name=f'{number}.{step}'))"
    together(8, code)
    assert names(cache) == [f"{number}.{step}" for number in range(8) for step in range(10)]
    assert not caplog.records and not list(cache.rglob("*.tmp"))


def test_a_kill_at_any_moment_leaves_every_entry_whole(cache):
    # Each writer is forked, to start at once. It does little but write, so that is where the kill finds it.
    code = """
        import itertools, os, random, signal, time
        store, rng, base = open_store(None), random.Random(0), entry()
        base = base._replace(result=base.result._replace(built=base.result.built._replace(blobs=(bytes(300_000),))))
        versions = [base._replace(created=step).encode() for step in range(5)]
        for round in range(40):
            started, announce = os.pipe()
            if not (writer := os.fork()):
                store.add(base.key, versions[round % 5])
                os.write(announce, b".")
                for data in itertools.cycle(versions):
                    store.add(base.key, data)
            os.read(started, 1)
            time.sleep(rng.uniform(0, 0.02))
            os.kill(writer, signal.SIGKILL)
            assert os.waitpid(writer, 0)[1] == signal.SIGKILL
            assert not [file.fault for file in store.files() if file.fault]
    """
    together(1, code)
    assert list(cache.rglob("*.tmp")), "no kill came in the middle of a write"
    assert {each.created for each in open_store(cache).entries()} == set(range(5))


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-10], "checksum does not match"),
        (lambda data: data.replace(b"layer", b"lazer"), "checksum does not match"),
        (lambda data: random.Random(0).randbytes(len(data)), "is damaged"),
        (lambda data: b"[" * 100_000, "is damaged"),
        (lambda data: entry(numbered(0)).encode(), "another graph's key"),
        (lambda data: json.dumps({"format": 99}).encode() + b"\n\xff", "has format 99"),
        (lambda data: entry(kind="novel").encode(), "of kind 'novel'"),
    ],
)
def test_an_unusable_file_is_a_miss_with_a_warning(cache, caplog, damage, warning):
    store = stored(cache, entry())
    [path] = cache.rglob("*.entry")
    path.write_bytes(damage(path.read_bytes()))
    assert isinstance(look_up(store, GRAPH, PLATFORM, ANYTHING), Miss)
    [message] = caplog.messages
    assert warning in message and str(path) in message
    assert look_up(stored(cache, entry(name="new")), GRAPH, PLATFORM, ANYTHING).name == "new"


def test_an_oversized_file_is_not_read(cache, caplog):
    store = stored(cache, entry())
    os.truncate(next(cache.rglob("*.entry")), LARGEST_ENTRY_BYTES + 1)
    assert store.entries() == [] and "over the limit" in caplog.text


@given(st.data())
def test_any_flipped_bit_is_noticed(data):
    content = bytearray(entry().encode())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(fe_tuner.CacheError):
        decode(bytes(content))


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_permissions_follow_the_umask(cache, umask):
    before = os.umask(umask)
    try:
        tune(cache)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in cache.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_an_unwritable_cache_still_gives_the_plan(tmp_path, caplog):
    (tmp_path / "file").touch()
    tuned = tune(tmp_path / "file" / "cache")
    assert (tuned.stored, tuned.entry.result.program) == (False, entry().result.program)
    assert "is not stored: cannot write to the cache" in caplog.text


# Permissions do not bind root, so the child gives up its rights. It works from inside the cache, since it may not
# pass through the folders above.
WITHOUT_WRITE_ACCESS = """
import os, pathlib
from fe_tuner.cache.store import Folder
searched(limit=5)  # reads the files that a search needs, which the other user may not be able to
os.chdir(os.environ["FE_TUNER_CACHE"])
store = Folder(pathlib.Path())
if os.geteuid() == 0:
    os.setuid(65534)
"""


@pytest.fixture
def make_read_only(cache):
    def set_modes(folders=0o555):
        for path in (cache, *cache.rglob("*")):
            path.chmod(folders if path.is_dir() else 0o444)

    yield set_modes
    set_modes(0o755)


def test_a_read_only_cache_serves_and_tunes(cache, make_read_only):
    tune(cache, limit=2)
    make_read_only()
    code = """
for options in (Options(limit=2), Options(limit=5)):
    tuned = tuning.stored_or_searched(GRAPH, options, REPLAY.platform, lambda: REPLAY.open_bench(GRAPH, options), store)
    print(tuned.fresh, tuned.stored)
"""
    assert together(1, WITHOUT_WRITE_ACCESS + code) == ["False True\nTrue False"]


def test_another_users_lock_is_respected(cache, make_read_only):
    code = "with store.turn(GRAPH.key, PLATFORM, 0.05) as in_time: print(in_time)"
    with open_store(cache).turn(GRAPH.key, PLATFORM, 0):
        make_read_only()
        assert together(1, WITHOUT_WRITE_ACCESS + code) == ["False"]


def test_of_eight_processes_one_searches_and_the_rest_load(cache):
    code = """
        import time
        def slow_bench():
            time.sleep(0.5)
            return REPLAY.open_bench(GRAPH, Options())
        tuned = tuning.stored_or_searched(GRAPH, Options(), REPLAY.platform, slow_bench, open_store(None))
        print(tuned.fresh, tuned.entry.created)
    """
    outputs = together(8, code)
    [only] = open_store(cache).entries()
    assert sorted(outputs) == [f"False {only.created}"] * 7 + [f"True {only.created}"]


def test_the_wait_is_bounded_and_a_killed_holder_frees_the_lock(cache, caplog, monkeypatch):
    monkeypatch.setattr(tuning, "PATIENCE_S", 0.2)
    code = "with open_store(None).turn(GRAPH.key, REPLAY.platform, 0): print('held', flush=True); input()"
    with children(1, code) as [holder]:
        assert holder.stdout.readline() == "held\n"
        with open_store(cache).turn(numbered(0).key, REPLAY.platform, 0) as in_time:
            assert in_time, "another graph need not wait"
        started = time.monotonic()
        assert tune(cache).fresh and time.monotonic() - started >= 0.2
        assert "another process is still tuning" in caplog.text
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        caplog.clear()
        assert tune(cache, force=True).fresh and not caplog.records


def test_a_search_is_repeated_only_to_look_harder(cache):
    requests = [{"limit": 3}, {"limit": 3}, {"limit": 2}, {"limit": 0}, {"limit": 99}, {"max_workspace": 2**30}]
    assert [tune(cache, **settings).fresh for settings in requests] == [True, False, False, True, False, True]
    assert tune(cache, force=True).fresh and len(open_store(cache).entries()) == 4


def timed(name, time_us, restrictions=ANYTHING, **effort):
    result = entry().result
    result = result._replace(time_us=time_us, effort=result.effort._replace(**effort))
    return entry(name=name, restrictions=restrictions)._replace(result=result)


def test_the_fastest_plan_that_the_request_permits_is_served(cache):
    ascending = [
        timed("light", 91.8),
        timed("deep and capped", 51.5, Restrictions(max_workspace=2**30), search="deep"),
        timed("brief and restricted", 50.0, Restrictions(deterministic=True), limit=2, timed=2),
    ]
    for each in ascending:
        assert look_up(stored(cache, each), GRAPH, PLATFORM, ANYTHING).name == each.name


def test_times_that_were_not_taken_alike_are_not_compared(cache):
    ascending = [
        timed("old timer", 10.0, timer=1),
        timed("restricted", 20.0, Restrictions(deterministic=True)),
        timed("cold", 30.0, cold_l2=True),
        timed("deep, with the old timer", 9.0, timer=1, search="deep"),
        timed("deep", 15.0, search="deep"),
    ]
    for each in ascending:
        assert look_up(stored(cache, each), GRAPH, PLATFORM, ANYTHING).name == each.name


def test_what_a_plan_uses_counts_and_not_what_it_was_allowed(cache):
    tight = Restrictions(max_workspace=100, deterministic=True)
    store = stored(cache, entry(name="frugal", limit=2, needs={"max_workspace": 100, "deterministic": True}))
    stored(cache, entry(name="greedy", limit=0, needs={"max_workspace": 101}))
    assert [look_up(store, GRAPH, PLATFORM, request).name for request in (tight, ANYTHING)] == ["frugal", "greedy"]


def variant(**change):
    return fe_tuner.conv(**GRAPH.arguments | change)


@pytest.mark.parametrize(
    ("fields", "restrictions", "reason"),
    [
        ({"graph": numbered(0)}, {}, "no entry for this graph in"),
        ({"graph": variant(dtype="bfloat16")}, {}, "stored for dtype bfloat16, asked for float16"),
        ({"graph": variant(layout="nchw")}, {}, "stored for layout nchw, asked for nhwc"),
        ({"kind": "replay"}, {}, "stored by a replay, which is never served"),
        ({"gpu": A100}, {}, f"stored for {A100}, running on {PLATFORM.gpu}"),
        ({"gpu": PLATFORM.gpu._replace(sm_count=60)}, {}, "60 SMs), running on"),
        ({"gpu": A100, "software": OLD_SOFTWARE}, {}, "SMs); stored for cuDNN 9.0.0"),
        ({"needs": {"max_workspace": 9}}, {"max_workspace": 8}, "uses 9 bytes of workspace"),
        ({"needs": {"deterministic": False}}, {"deterministic": True}, "uses nondeterminism"),
        ({"needs": {"tf32": True}}, {"tf32": False}, "uses TF32"),
        ({"needs": {"forms": True}}, {"forms": False}, "uses an equivalent form"),
        ({"needs": {"constant_weights": True}}, {}, "uses constant weights"),
    ],
)
def test_a_miss_says_why(cache, fields, restrictions, reason):
    miss = look_up(stored(cache, entry(**fields)), GRAPH, PLATFORM, Restrictions(**restrictions))
    assert reason in miss.reason and not miss.stale


def test_every_operation_can_miss_and_be_found_from_another_size(cache):
    for graph in {graph.op: graph for graph, _ in map(case, range(300))}.values():
        store = open_store(cache / graph.op)
        assert "no entry for this graph" in look_up(store, graph, PLATFORM, ANYTHING).reason
        stored(cache / graph.op, entry(graph))
        assert graph.key in members(store.index(), family_of(graph.problem)[0])


@pytest.mark.parametrize(
    ("field", "value", "label"), [("cudnn", "9.0.0", "cuDNN"), ("frontend", "1.0", "frontend"), ("cuda", 11, "CUDA")]
)
def test_other_software_is_stale_and_the_nearest_entry_gives_the_reason(cache, field, value, label):
    old = entry(software=PLATFORM.software._replace(**{field: value}))
    miss = look_up(stored(cache, old, entry(gpu=A100), entry(kind="replay")), GRAPH, PLATFORM, ANYTHING)
    assert miss == Miss(f"stored for {label} {value}, running {label} {getattr(PLATFORM.software, field)}", stale=True)


def test_stale_work_repeats_each_search_once(cache):
    def old(graph, name, **fields):
        return entry(graph, name=name, software=OLD_SOFTWARE, **fields)

    capped = Restrictions(max_workspace=64)
    store = stored(
        cache,
        *(old(GRAPH, "brief", limit=2), old(GRAPH, "thorough", limit=5, created=1)),
        old(GRAPH, "capped", restrictions=capped, created=2),
        *(old(numbered(0), "redone"), entry(numbered(0))),
        *(old(numbered(1), "half redone", created=3), entry(numbered(1), limit=2)),
        *(old(numbered(2), "other GPU", gpu=A100), old(numbered(3), "replayed", kind="replay")),
        old(GRAPH, "own", created=4)._replace(problem={"op": "pygraph", "nodes": []}),
    )
    assert [(each.name, item and (item.graph, item.options)) for each, item in stale_work(store, PLATFORM)] == [
        ("thorough", (GRAPH, Options(limit=5))),
        ("capped", (GRAPH, Options(max_workspace=64))),
        ("half redone", (numbered(1), Options())),
        ("own", None),
    ]
