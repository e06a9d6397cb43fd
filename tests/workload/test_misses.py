"""The file in which a service records its misses."""

from random import Random

import pytest
from entries import cli_json, numbered, together
from feature_cases import fused, in_a_frame

from fe_tuner import conv, conv_transpose, sdpa
from fe_tuner.search.options import Options
from fe_tuner.workload import misses
from fe_tuner.workload.misses import record_misses
from fe_tuner.workload.reader import read_workloads


@pytest.fixture
def path(tmp_path):
    return tmp_path / "notes" / "misses.yaml"


def requests(numbers):
    return [(numbered(number), Options()) for number in numbers]


def recorded(path):
    return [(item.graph, item.options) for item in read_workloads([path])]


def test_check_reads_back_the_keys_and_restrictions(path):
    missed = [
        (conv((1, 8, 9), (8, 4, 3), padding=[(1, 2)], groups=2, dtype="float32"), Options(tf32=False, max_workspace=0)),
        (conv_transpose((1, 8, 7, 7), (8, 4, 3, 3), stride=2, output_padding=1), Options(limit=0, budget=1e-5)),
        (sdpa((1, 4, 1, 8), (1, 2, 9, 8), causal="bottom_right", scale=1e-6, lengths=True), Options(forms=False)),
        (numbered(0), Options(deterministic=True, constant_weights=True, max_workspace=2**63 - 1)),
        (numbered(0), Options()),
    ]
    record_misses(path, missed)
    rows = cli_json("check", path)
    assert [(row["key"], Options(*map(row.get, Options._fields))) for row in rows] == [(g.key, o) for g, o in missed]


def test_there_are_no_repeats(path):
    record_misses(path, requests([0, 1, 0]))
    record_misses(path, [*requests([1, 2]), (numbered(0), Options(limit=3))])
    assert recorded(path) == requests([0, 1, 2])


def test_the_file_stops_growing_at_its_limit(path, caplog):
    record_misses(path, requests(range(9000)))
    full = path.read_bytes()
    record_misses(path, requests([9001]))
    assert path.read_bytes() == full and misses.LARGEST_FILE_BYTES - 200 < len(full) <= misses.LARGEST_FILE_BYTES
    assert caplog.text.count("reached its limit") == 2
    kept = recorded(path)
    assert kept == requests(range(len(kept)))


def test_processes_lose_nothing_and_repeat_nothing(path):
    code = """
        from pathlib import Path
        from fe_tuner.workload.misses import record_misses
        for step in range(10):
            record_misses(Path(sys.argv[1]), [(numbered(n), Options()) for n in (step, 10 * number + step)])
    """
    together(4, code, path)
    kept = recorded(path)
    assert len(kept) == 40 and set(kept) == set(requests(range(40)))


def test_another_file_is_left_alone(tmp_path, caplog):
    (tmp_path / "mine.yaml").write_text("graphs: []\n")
    record_misses(tmp_path / "mine.yaml", requests([0]))
    assert (tmp_path / "mine.yaml").read_text() == "graphs: []\n" and "left alone" in caplog.text


@pytest.mark.parametrize("name", ["file/misses.yaml", "folder", "a\0b"])
def test_a_path_that_cannot_be_written_only_warns(tmp_path, caplog, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    record_misses(tmp_path / name, requests([0]))
    assert "a miss is not recorded" in caplog.text


def test_a_prologue_and_slices_are_read_back(path):
    graphs = [in_a_frame(Random(seed), fused(Random(seed), numbered(seed))) for seed in range(20)]
    record_misses(path, [(graph, Options()) for graph in graphs])
    assert [graph.key for graph, _ in recorded(path)] == [graph.key for graph in graphs]
