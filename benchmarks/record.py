"""Records searches on a GPU, for `fe-tuner tune --replay` and the tests.

python benchmarks/record.py benchmarks/recorded.yaml src/fe_tuner/recordings
"""

import argparse
import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fe_tuner.batch.machines import gpu_machine
from fe_tuner.replay import ReplayBench, new_recording, write_recording
from fe_tuner.search.options import Options
from fe_tuner.search.search import search
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

first_gpu = functools.cache(gpu_machine)


@contextlib.contextmanager
def recording_of(item: Item, folder: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """A new recording, and the live bench from which a ReplayBench fills it."""
    machine = first_gpu()
    recording = new_recording(item.name, item.graph, machine.platform)
    with machine.open_bench(item.graph, Options(search="deep")) as live:
        yield recording, live
    folder.mkdir(parents=True, exist_ok=True)
    write_recording(folder / (re.sub(r"\W", "_", item.name) + ".json.gz"), recording)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    settings = parser.parse_args()
    for item in read_workloads([settings.workload]):
        with recording_of(item, settings.folder) as (recording, live):
            for options in (Options(limit=0), Options(search="deep").applied_to(item.graph)):
                search(ReplayBench(recording, options.restrictions, live), item.graph, options, item.name)
            bench = ReplayBench(recording, item.options.restrictions, live)
            for program in bench.candidates():  # any of them may win under other options
                if item.graph.has_hard_inputs and bench.check(program).outcome == "ok":
                    bench.stress(program)
        print(f"{item.name}: {len(recording['answers'])} answers")


if __name__ == "__main__":
    main()
