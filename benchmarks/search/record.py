"""Records searches on a GPU, for `fe-tuner tune --replay` and the tests.

python -m benchmarks.search.record benchmarks/search/recorded.yaml src/fe_tuner/recordings
"""

import argparse
import contextlib
import functools
import gzip
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fe_tuner.batch.machines import gpu_machine
from fe_tuner.batch.replay import RECORDED_ROUNDS, ReplayBench
from fe_tuner.candidates import all_sources
from fe_tuner.ops.kernel import Kernel
from fe_tuner.program import Program
from fe_tuner.search.bench import DeepBench, Trial
from fe_tuner.search.options import Options, Restrictions
from fe_tuner.search.search import search
from fe_tuner.workload.expand import Item
from fe_tuner.workload.reader import read_workloads

first_gpu = functools.cache(gpu_machine)


class RecordingBench(ReplayBench):
    """A replay that first asks a live bench for whatever its recording lacks."""

    def __init__(self, recording: dict[str, Any], restrictions: Restrictions, live: DeepBench) -> None:
        super().__init__(recording, restrictions)
        self._live = live

    def _record(self, key: str, ask: Callable[[], Any]) -> None:
        if key not in self._answers:
            started = self._live.elapsed()
            self._answers[key] = [json.loads(json.dumps(ask())), round(self._live.elapsed() - started, 4)]

    def _answer(self, question: str, *about: Any, **settings: Any) -> Any:
        self._record(" ".join([question, *map(str, about)]), lambda: self._ask(question, *about))
        return super()._answer(question, *about, **settings)

    def _ask(self, question: str, *about: Any) -> Any:
        if question == "listed" and not about:
            steps = (program.cudnn_step for program in self._live.candidates())
            return [(*step[:2], "split") if step.graph else step[:2] for step in steps]
        if question == "time":
            return [round(time, 2) for time in self._live.time(about, RECORDED_ROUNDS)[0]]
        answer = getattr(self._live, question)(*about)
        if question == "listed":
            return [step[:2] for step in answer]
        return answer[1:5] if isinstance(answer, Trial) else answer

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        if kernels:
            self._record("kernels", lambda: self._live.compile_ahead(kernels))
        super().compile_ahead(kernels)

    def start_compiling(self, programs: Sequence[Program]) -> None:
        new, started = [each for each in programs if f"compile {each}" not in self._answers], self._live.elapsed()
        self._live.start_compiling(new)
        while not all(f"compile {program}" in self._answers for program in new):
            for program in self._live.compiled(1.0):
                self._answers[f"compile {program}"] = [None, round(self._live.elapsed() - started, 4)]
        super().start_compiling(programs)


@contextlib.contextmanager
def recording_of(item: Item, folder: Path) -> Iterator[Callable[[Restrictions], RecordingBench]]:
    """Yields a maker of benches that all add to one new recording, which is written at the end."""
    gpu, software, _ = first_gpu().platform
    recording = {"name": item.name, "op": item.graph.op, "arguments": item.graph.arguments, "answers": {}}
    recording |= {"gpu": gpu._asdict(), "software": software._asdict()}
    with first_gpu().open_bench(item.graph, Options(search="deep")) as live:
        yield lambda restrictions: RecordingBench(recording, restrictions, live)
    folder.mkdir(parents=True, exist_ok=True)
    data = gzip.compress(json.dumps(recording, separators=(",", ":")).encode(), mtime=0)
    (folder / (re.sub(r"\W", "_", item.name) + ".json.gz")).write_bytes(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    settings = parser.parse_args()
    for item in read_workloads([settings.workload]):
        with recording_of(item, settings.folder) as new_bench:
            for options in (Options(limit=0), Options(search="deep").applied_to(item.graph)):
                search(new_bench(options.restrictions), item.graph, options, all_sources(), item.name)
            bench = new_bench(item.options.restrictions)
            for program in bench.candidates():  # any of them may win under other options
                if item.graph.has_hard_inputs and bench.check(program).outcome == "ok":
                    bench.stress(program)
        print(f"recorded {item.name}")


if __name__ == "__main__":
    main()
