"""Runs many random models under the backend, each layer on a plan that is drawn by lot, and compares with float64.

PYTHONPATH=tests python -m gpu.random_models --count 700
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from random import Random
from unittest.mock import patch

import torch
from model_checks import own_faults
from random_models import draw

import fe_tuner
from fe_tuner.cache.entry import Comparison
from fe_tuner.gpu.measure.bench import open_graph_bench
from fe_tuner.gpu.system import loader
from fe_tuner.plans.request import Request
from fe_tuner.pytorch import choose
from fe_tuner.pytorch.compile.fusing import sums
from fe_tuner.pytorch.compile.replay import trial
from fe_tuner.pytorch.compile.replay.replayer import Replayer
from fe_tuner.workers import ahead

from .random_graphs import Lottery

_CALLS = 7  # at each size, so that a backward pass is replayed too


def fill_free_memory():
    """With NaN in every format, so that a read of memory that nothing has written shows."""
    torch.cuda.synchronize()
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                loader.cupy().cuda.runtime.memset(address, 0xFF, block["size"])
            address += block["size"]
    torch.cuda.synchronize()


@contextlib.contextmanager
def plans_by_lot(seed):
    """Any candidate that is right can win its search, and every winner beats PyTorch. Gives each winner's entry."""
    winners, search = [], Request.in_place_of_a_miss

    @contextlib.contextmanager
    def open_bench(share_left_out, request, options, inputs, in_worker):
        with open_graph_bench(request.device, request.graph, options) as bench:
            yield Lottery(bench, f"{seed} {request.graph.key}", share_left_out)

    def drawn(request):
        for share in (0.6, 0):  # every candidate may have been left out
            with (
                patch.object(Request, "_open_bench", functools.partialmethod(functools.partial(open_bench, share))),
                contextlib.suppress(*[fe_tuner.NoPlanError] * bool(share)),
            ):
                winners.append((tuned := search(request)).entry)
                return tuned

    with (
        patch.object(Request, "in_place_of_a_miss", drawn),
        patch.object(choose, "comparison", lambda *_: Comparison("", 1.0, 2.0)),
        patch.object(ahead, "start", lambda *_: None),  # the cores are busy with other models
    ):
        yield winners


@contextlib.contextmanager
def forced_replay():
    """Every region that can be captured is. Gives a list, which gets the region of each replay."""
    regions, replay = [], Replayer._replay

    def counted(self, *arguments):
        outputs = replay(self, *arguments)
        regions.extend([self._region] * (outputs is not None))
        return outputs

    with (
        patch.object(Replayer, "_replay", counted),
        patch.object(trial.Sample, "times", lambda _: trial.Times(1.0, 1.0)),
        patch.object(trial, "replay_pays", lambda *_: True),
    ):
        yield regions


@contextlib.contextmanager
def _products_in_tf32(allowed):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def outcome(cache, seed):
    """The model's own faults, those that plain torch.compile has too, the sources of its plans, and its replays."""
    drawn, random = draw(seed), Random(seed)
    options = {"cache": cache, "limit": 1, "constant_weights": drawn.weights == "constant"}
    options["triton.autotune_pointwise"] = False  # which only multiplies the kernels to compile
    # The allocator keeps these, so that later tensors come from memory that has been filled.
    [torch.empty(size, dtype=torch.uint8, device="cuda") for size in [2**19] * 64 + [2**26]]
    with (
        plans_by_lot(seed) as winners,
        forced_replay() as replays,
        _products_in_tf32(random.random() < 0.5),
        patch.object(sums, "FEWEST_BYTES", random.choice([0, sums.FEWEST_BYTES])),
    ):
        compile = functools.partial(torch.compile, backend="fe_tuner", dynamic=drawn.dynamic, options=options)
        try:
            own, shared = own_faults(drawn, "cuda", compile, fill_free_memory, _CALLS)
        except Exception:  # noqa: BLE001
            own, shared = [traceback.format_exc()[-2500:]], []
    plans = "; ".join(f"{entry.result.program}" for entry in winners)
    sources = [entry.result.recipe.source for entry in winners]
    return [f"{fault} ({drawn}), on: {plans}" for fault in own], shared, sources, len(replays)


def _be_quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def run(seeds, processes):
    """Prints what was found, and returns whether all of it was right."""
    counts, sources = Counter(), Counter()
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _be_quiet) as pool,
    ):
        futures = {pool.submit(outcome, cache, seed): seed for seed in seeds}
        for future in as_completed(futures):
            seed, error = futures[future], future.exception()
            own, shared, winners, replays = ([repr(error)], [], [], 0) if error else future.result()
            counts.update(models=1, failed=int(bool(own)), shared=int(bool(shared)), replayed=int(bool(replays)))
            sources.update(winners)
            for fault in own:
                print(f"seed {seed}, FAILED: {fault}", flush=True)
            for fault in shared[:1]:
                print(f"seed {seed}, as under plain torch.compile: {fault}", flush=True)
            print(f"seed {seed} is done, with {len(winners)} plans and {replays} replays", flush=True)
    print(f"{counts['replayed']} models were replayed")
    print(f"{sources.total()} plans:", ", ".join(f"{count} {source}" for source, count in sources.most_common()))
    print(
        f"{counts['models']} models, {counts['failed']} failed; {counts['shared']} have a fault of torch.compile's own"
    )
    return sources.total() > 0 and counts["replayed"] > 0 and not counts["failed"]


if __name__ == "__main__":
    from gpu import random_models  # under the name by which workers can import it

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=700)
    parser.add_argument("--processes", type=int, default=16)
    settings = parser.parse_args()
    sys.exit(0 if random_models.run(range(settings.first, settings.first + settings.count), settings.processes) else 1)
