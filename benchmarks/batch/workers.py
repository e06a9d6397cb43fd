"""What worker processes add to the time of a batch.

    python -m benchmarks.batch.workers [--graphs 200]

The same graphs are tuned by the command, which uses a worker, and by a script that calls `tune`. Both are timed
from the start of their process to its end.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fe_tuner.workload.reader import read_workloads

IN_ONE_PROCESS = """
import sys, fe_tuner
from fe_tuner.workload.reader import read_workloads
for item in read_workloads([sys.argv[1]]):
    fe_tuner.tune(item.graph, cache=sys.argv[3])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=200)
    count = parser.parse_args().graphs
    layers = [item.graph for item in read_workloads([Path(__file__).parents[2] / "configs" / "resnet50.yaml"])]
    graphs = [
        {"op": layer.op, **layer.arguments, "x": [8 * (1 + turn), *layer.arguments["x"][1:]]}
        for turn in range(math.ceil(count / len(layers)))
        for layer in layers
    ]
    with tempfile.TemporaryDirectory() as folder:

        def seconds(name: str, start: list[str], graphs: list[dict[str, object]]) -> float:
            Path(folder, "graphs.json").write_text(json.dumps(graphs))
            started = time.perf_counter()
            command = [sys.executable, *start, f"{folder}/graphs.json", "--cache", f"{folder}/{name}"]
            subprocess.run(command, capture_output=True, check=True)
            return time.perf_counter() - started

        seconds("warm-up", ["-m", "fe_tuner", "tune"], graphs[:6])  # so that neither side compiles the checker
        alone = seconds("alone", ["-c", IN_ONE_PROCESS], graphs[:count])
        with_worker = seconds("worker", ["-m", "fe_tuner", "tune"], graphs[:count])
    added = with_worker / alone - 1
    print(f"{count} graphs: {alone:.1f} s in one process, {with_worker:.1f} s with a worker ({added:+.1%})")


if __name__ == "__main__":
    main()
