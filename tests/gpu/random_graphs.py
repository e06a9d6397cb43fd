"""Stores a randomly drawn plan for each of many random graphs, and compares it in full with float64 after loading.

PYTHONPATH=tests python -m gpu.random_graphs --count 2000
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from random import Random

import feature_cases as cases
import form_cases
from support import random_attention, random_convolution

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.gpu.system.device import open_device
from fe_tuner.plans.tuning import stored_or_searched
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Options
from fe_tuner.workers.bench import open_worker_bench

CONVOLUTIONS = ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose"]


def convolution(random):
    kind = random.choice(CONVOLUTIONS), random.choice(cases.DTYPES[:3]), random.choice(["nchw", "nhwc"])
    graph = random_convolution(random, *kind, large=True)
    return cases.fused(random, graph) if random.random() < 0.3 else graph


def in_a_frame(random):
    """With a prologue or slices, round a layer that cuDNN, a form or a kernel of ours may take."""
    makers = [
        convolution,
        convolution,
        form_cases.depthwise,
        form_cases.for_tensor_cores,
        form_cases.CASES["merge_groups"],
    ]
    while (graph := random.choice(makers)(random)).op not in ("conv", "conv_transpose"):
        pass
    return cases.in_a_frame(random, graph, step=random.choice([1, 8]))


def with_sums(random):
    makers = [convolution, form_cases.for_tensor_cores, form_cases.for_tensor_cores]
    while (graph := random.choice(makers)(random)).op not in cases.PRODUCTS or graph.layout == "nchw":
        pass
    return cases.summed(random, graph)


def attention(random):
    op = random.choice(list(cases.ATTENTIONS))
    if random.random() < 0.6:
        return cases.random_attention_features(random, op, large=True)
    return random_attention(random, op, random.choice(cases.DTYPES[:2]), random.choice(["bhsd", "bshd"]), large=True)


def norm(random):
    return cases.random_norm(random, large=True)


MAKERS = [
    *[convolution] * 5,
    *[attention] * 4,
    *form_cases.CASES.values(),
    *[lambda random: cases.for_own_attention(random, random.choice(list(cases.ATTENTIONS)), large=True)] * 2,
    form_cases.depthwise,
    form_cases.large_filter,
    form_cases.narrow_weight_gradient,
    lambda random: form_cases.for_tensor_cores(random, dtypes=[random.choice(cases.DTYPES[:2])]),
    lambda random: cases.random_matmul(random, random.choice(cases.DTYPES), large=True),
    norm,
    *[in_a_frame] * 3,
    *[lambda random: cases.random_norm_of_training(random, random.choice(cases.NORMS), large=True)] * 2,
    with_sums,
    lambda random: cases.random_layer_norm(random, random.choice(["layer_norm", "layer_norm_backward"]), large=True),
]


def case(seed):
    """A graph, and which search finds its plan."""
    random = Random(seed)
    graph = MAKERS[seed % len(MAKERS)](random)
    searches = ["light"] * 8 + ["deep"] + ["nearest"] * (graph.op in CONVOLUTIONS)
    return graph, random.choice(searches)


class Lottery:
    """A bench whose times are drawn, and which leaves candidates out at random, so that any that is right can win."""

    def __init__(self, bench, seed, share_left_out):
        self._bench, self._seed, self._share_left_out = bench, seed, share_left_out

    def __getattr__(self, name):
        return getattr(self._bench, name)

    def _drawn(self, purpose, program):
        return Random(f"{self._seed} {purpose} {program}").random()

    def compile_ahead(self, kernels):
        pass  # few of them will be wanted

    def check(self, program, patience_s=math.inf):
        is_listed = program in self._bench.candidates()  # one of a long list would always be left to win
        lots = [self._drawn("check", program), *([self._drawn("check", "the list")] if is_listed else [])]
        if min(lots) < self._share_left_out:
            return Trial(str(program), "excluded", "by lot")
        return self._bench.check(program)._replace(time_us=None)  # with endless patience, since the GPU is shared

    def time(self, programs, rounds):
        return [[10 + 5 * self._drawn("time", program)] * rounds for program in programs]


@contextlib.contextmanager
def open_lottery(graph, options, seed, share_left_out):
    """Opened in a worker, since a deep search's candidates may crash."""
    from fe_tuner.gpu.measure.bench import open_graph_bench

    with open_graph_bench(open_device(), graph, options) as bench:
        yield Lottery(bench, seed, share_left_out)


def drawn_entry(graph, options, seed, cache):
    graph = graph.anonymous

    def search(share_left_out):
        opener = functools.partial(open_lottery, graph, options, seed, share_left_out)
        bench = functools.partial(open_worker_bench, opener, "lottery")
        return stored_or_searched(graph, options, open_device().platform, bench, open_store(cache)).entry

    if options.search == "heuristic":
        with contextlib.suppress(fe_tuner.NoPlanError):  # every candidate may have been left out
            return search(0.6)
    return search(0)


def store_plan(folder, seed):
    """Returns what kind of plan was stored, or None and why there is none."""
    (graph, search), cache = case(seed), Path(folder, str(seed))
    options = Options(search="deep", limit=2, budget=1.0) if search == "deep" else Options(limit=1)
    try:
        if search == "nearest":
            batch, *others = graph.arguments["x"]
            drawn_entry(
                getattr(fe_tuner, graph.op)(**graph.arguments | {"x": (batch + 1, *others)}), options, seed, cache
            )
            options = options._replace(search="nearest")
        result = drawn_entry(graph, options, seed, cache).result
    except fe_tuner.NoPlanError as error:
        return None, str(error)[:500]
    thrown_out = [trial for trial in result.trials if trial.rejected or trial.dangerous]
    kind = f"{graph.op}, {search} search, {result.recipe.source}{'' if result.recipe.listed else ' with other knobs'}"
    return kind, "; ".join(f"{trial.candidate}: {trial.reason}" for trial in thrown_out)[:500]


def load_and_compare(folder, seed):
    from . import oracle

    oracle.assert_right(fe_tuner.load(case(seed)[0], on_miss="error", cache=Path(folder, str(seed))), seed)


def outcome(storing, loading, folder, seed):
    """What kind of plan the graph got, if any, and whether all went right. Findings are printed as they come."""
    kind = None
    try:
        kind, remark = storing.submit(store_plan, folder, seed).result()
        if remark:
            print(f"seed {seed}, {'thrown out' if kind else 'no plan'}: {remark}", flush=True)
        if kind:
            loading.submit(load_and_compare, folder, seed).result()
    except Exception as error:  # noqa: BLE001
        print(f"seed {seed}, FAILED: {kind}: {error!r:.500}{str(error.__cause__)[-800:]}", flush=True)
        return kind, False
    return kind, True


def run(seeds, processes):
    """Prints what was compared, and returns whether all of it was right."""
    spawn, kinds, wrong = multiprocessing.get_context("spawn"), Counter(), 0
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(processes, spawn) as storing,
        ProcessPoolExecutor(max(1, processes // 3), spawn) as loading,
        ThreadPoolExecutor(2 * processes) as threads,
    ):
        for kind, right in threads.map(functools.partial(outcome, storing, loading, folder), seeds):
            kinds[kind or "no plan"] += 1
            wrong += not right
            if kinds.total() % 100 == 0:
                print(f"{kinds.total()} done, {wrong} failed, {kinds['no plan']} with no plan", flush=True)
    for kind, count in sorted(kinds.items()):
        print(f"{count:5} {kind}")
    compared = kinds.total() - kinds["no plan"]
    print(f"{compared} compared, {wrong} failed")
    return compared > 0 and not wrong


if __name__ == "__main__":
    from gpu import random_graphs  # under the name by which workers can import it

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=16)
    settings = parser.parse_args()
    sys.exit(0 if random_graphs.run(range(settings.first, settings.first + settings.count), settings.processes) else 1)
