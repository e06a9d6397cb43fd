"""Compares ways of searching the knobs, for gain per second, on recorded searches.

    python benchmarks/strategies.py FOLDER --record WORKLOAD    # on a GPU: runs every strategy, and records it
    python benchmarks/strategies.py FOLDER                      # anywhere: replays them

Forms and engines that compile are left out, so that only the knobs count.
All strategies start from the same listed plans.
"""

import argparse
import itertools
import random
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from record import recording_of

from fe_tuner.cli.output import table
from fe_tuner.forms.program import CudnnStep
from fe_tuner.ops import Graph
from fe_tuner.replay import Replay, ReplayBench
from fe_tuner.search import knobs
from fe_tuner.search.bench import Engine
from fe_tuner.search.deep import Explorer, Moves
from fe_tuner.search.ledger import Ledger
from fe_tuner.search.options import Options
from fe_tuner.workload.reader import read_workloads

SECONDS = (0.25, 0.5, 1.0, 2.0)


def two_at_a_time(engine: Engine, step: CudnnStep) -> list[list[CudnnStep]]:
    current = dict(step.knobs)
    near = {knob.name: knobs.values(knob, current.get(knob.name))[:24] for knob in engine.knobs}
    pairs = [
        [knobs.changed(step, **{one: a, other: b}) for a in near[one] for b in near[other][:8]]
        for one, other in itertools.combinations(near, 2)
    ]
    return knobs.moves(engine, step) + pairs


def at_random(engine: Engine, step: CudnnStep) -> list[list[CudnnStep]]:
    seeded = random.Random(str(step))

    def draw() -> CudnnStep:
        return CudnnStep.of(step.engine, {knob.name: seeded.choice(knobs.values(knob, None)) for knob in engine.knobs})

    return [[draw() for _ in range(40)] for _ in range(6)]


STRATEGIES: dict[str, Moves] = {
    "one knob at a time": knobs.moves,
    "then two at a time": two_at_a_time,
    "at random": at_random,
}


class WithoutCompilers(ReplayBench):
    def engines(self, inner: Graph | None) -> list[Engine]:
        return [engine for engine in super().engines(inner) if not engine.compiled]


def gains(graph: Graph, recording: dict[str, Any], moves: Moves, live: Any = None) -> list[float]:
    """Over the best of ten listed plans, after each of SECONDS."""
    options = Options(search="deep", budget=SECONDS[-1] / 0.9, forms=False)
    bench = WithoutCompilers(recording, options.restrictions, live)
    ledger = Ledger(bench, options, ())
    listed = list(itertools.islice(filter(ledger.works, bench.candidates()), options.limit))
    Explorer(ledger, graph, options, moves).explore(listed)
    start = min(map(ledger.time_us, listed))
    found = [(trial.found_s, ledger.time_us(program)) for program, trial in ledger.trials.items()]
    return [start / min([start, *(time for when, time in found if when <= seconds)]) for seconds in SECONDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--record", metavar="WORKLOAD")
    settings = parser.parse_args()
    for item in read_workloads([settings.record] if settings.record else []):
        with recording_of(item, settings.folder) as (recording, live):
            for moves in STRATEGIES.values():
                gains(item.graph, recording, moves, live)
    replay = Replay(settings.folder)
    print(f"{len(replay.recordings)} graphs on {replay.platform.gpu.model}; gain over ten listed plans, geometric mean")
    rows = []
    for name, moves in STRATEGIES.items():
        columns = zip(*(gains(graph, recording, moves) for graph, recording in replay.recordings.items()))
        rows.append([name, *(f"{geometric_mean(column):.3f}" for column in columns)])
    table(["strategy", *(f">{seconds} s" for seconds in SECONDS)], rows)


if __name__ == "__main__":
    main()
