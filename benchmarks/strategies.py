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

from record import recording_of

from fe_tuner.batch.replay import Replay, ReplayBench
from fe_tuner.candidates import knobs
from fe_tuner.candidates.knobs import Moves
from fe_tuner.cli.output import table
from fe_tuner.ops import Graph
from fe_tuner.program import CudnnStep
from fe_tuner.search.bench import Engine
from fe_tuner.search.deep import DeepSearch
from fe_tuner.search.history import History
from fe_tuner.search.options import Options, Restrictions
from fe_tuner.search.source import Context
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


def gains(graph: Graph, bench: ReplayBench, moves: Moves) -> list[float]:
    """Over the best of ten listed plans, after each of SECONDS."""
    options = Options(search="deep", budget=SECONDS[-1] / 0.9, forms=False)
    history = History(bench, options, ())
    listed = list(itertools.islice(filter(history.works, bench.candidates()), options.limit))
    deep = DeepSearch(Context(graph, options, history))
    deep.try_candidates([])
    source = knobs.Knobs()
    source.moves = moves
    deep.refine([source])
    start = min(map(history.time_us, listed))
    found = [(trial.found_s, history.time_us(program)) for program, trial in history.trials.items()]
    return [start / min([start, *(time for when, time in found if when <= seconds)]) for seconds in SECONDS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--record", metavar="WORKLOAD")
    settings = parser.parse_args()
    for item in read_workloads([settings.record] if settings.record else []):
        with recording_of(item, settings.folder) as new_bench:
            for moves in STRATEGIES.values():
                gains(item.graph, new_bench(Restrictions()), moves)
    replay = Replay(settings.folder)
    print(f"{len(replay.recordings)} graphs on {replay.platform.gpu.model}; gain over ten listed plans, geometric mean")
    rows = []
    for name, moves in STRATEGIES.items():
        benches = {graph: ReplayBench(recording, Restrictions()) for graph, recording in replay.recordings.items()}
        columns = zip(*(gains(graph, bench, moves) for graph, bench in benches.items()))
        rows.append([name, *(f"{geometric_mean(column):.3f}" for column in columns)])
    table(["strategy", *(f">{seconds} s" for seconds in SECONDS)], rows)


if __name__ == "__main__":
    main()
