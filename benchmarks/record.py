"""Records searches on a GPU, for `fe-tuner tune --replay` and the tests.

python benchmarks/record.py benchmarks/recorded.yaml src/fe_tuner/recordings
"""

import argparse
import json
import re
from pathlib import Path

from fe_tuner.batch import gpu_machine
from fe_tuner.replay import record
from fe_tuner.workload.reader import read_workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    settings = parser.parse_args()
    settings.folder.mkdir(parents=True, exist_ok=True)
    machine = gpu_machine(None)
    for item in read_workloads([settings.workload]):
        with machine.open_bench(item.graph, item.options) as bench:
            recording = record(bench, item.name, item.graph, machine.platform)
        path = settings.folder / (re.sub(r"\W", "_", item.name) + ".json")
        # One candidate on each line keeps the files small and their diffs readable.
        path.write_text(json.dumps(recording).replace('{"program"', '\n{"program"') + "\n")
        print(f"{path}: {len(recording['candidates'])} candidates")


if __name__ == "__main__":
    main()
