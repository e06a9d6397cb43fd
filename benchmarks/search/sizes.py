"""What tuned neighbours give a model that runs at many image sizes.

    python -m benchmarks.search.sizes [--model resnet18] [--budget 3] [--others 32] [--sample 60] [--deep 12]

The model is searched deeply at three sizes, and then tuned with limit=10 at the others. A sample of those graphs is
also loaded with on_miss="nearest" from a bundle of the three sizes alone, and a part of it gets its own deep search.
"""

import argparse
import functools
import logging
import random
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import torch
import torchvision

import fe_tuner
import fe_tuner.pytorch
from benchmarks import peer, two_ways
from fe_tuner.cache import open_store
from fe_tuner.cache.maintenance import export_bundle

DEEP_SIZES = (256, 512, 768)
OTHER_SIZES = [size for size in range(224, 784, 16) if size not in DEEP_SIZES]


def graphs_at(model: torch.nn.Module, batch: int, sizes: list[int]) -> list[fe_tuner.Graph]:
    images = (torch.empty(batch, size, size, 3, device="meta", dtype=torch.half).permute(0, 3, 1, 2) for size in sizes)
    return list(dict.fromkeys(graph for x in images for graph in fe_tuner.pytorch.trace(model, x).graphs.values()))


def timed(function, graphs, **settings) -> tuple[dict[fe_tuner.Graph, fe_tuner.Plan], list[float]]:
    plans, seconds = {}, []
    for graph in graphs:
        started = time.perf_counter()
        plans[graph] = function(graph, **settings)
        seconds.append(time.perf_counter() - started)
    return plans, seconds


def report(sides: dict[str, dict[fe_tuner.Graph, fe_tuner.Plan]]) -> None:
    rows = {}
    for graph in sides["nearest"]:
        inputs = peer.random_inputs(graph)
        calls = {side: functools.partial(plans[graph], *inputs) for side, plans in sides.items() if graph in plans}
        rows[graph] = two_ways.gpu_times(calls)
    for number, way in enumerate(two_ways.WAYS):
        deep = [row for row in rows.values() if "deep" in row]
        over = (
            f"{side} {geometric_mean(row[side][number] / row['deep'][number] for row in deep):.3f}" for side in sides
        )
        print(f"Time over a graph's own deep search, {way}: {', '.join(over)}")
        shares = [row["nearest"][number] / row["first guess"][number] for row in rows.values()]
        slower = f"over 3% slower on {sum(share > 1.03 for share in shares)}, at worst {max(shares):.3f}"
        print(f"  nearest over the first guess, on {len(rows)} graphs: {geometric_mean(shares):.3f}; {slower}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet18", help="one of torchvision's")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--budget", type=float, help="seconds for each deep search at the three sizes")
    parser.add_argument("--others", type=int, default=32, help="how many other sizes")
    parser.add_argument("--sample", type=int, default=60, help="how many of their graphs are timed")
    parser.add_argument("--deep", type=int, default=12, help="how many of those get their own deep search")
    settings, seeded = parser.parse_args(), random.Random(0)
    logging.getLogger("fe_tuner").setLevel(logging.ERROR)
    with torch.device("meta"):
        model = torchvision.models.get_model(settings.model).to(torch.half, memory_format=torch.channels_last).eval()
    known = graphs_at(model, settings.batch, list(DEEP_SIZES))
    sizes = seeded.sample(OTHER_SIZES, settings.others)
    others = [graph for graph in graphs_at(model, settings.batch, sizes) if graph not in known]
    sample = seeded.sample(others, min(settings.sample, len(others)))
    with tempfile.TemporaryDirectory() as folder:
        cache, bundle = Path(folder, "cache"), Path(folder, "plans.zip")
        timed(fe_tuner.tune, known, search="deep", budget=settings.budget, cache=cache)
        print(f"{peer.versions()}; {settings.model}, {len(known)} graphs searched deeply")
        export_bundle(open_store(cache), bundle)
        # First, or it would find the driver's cache of compiled kernels warmed by the light searches.
        nearest, seconds = timed(fe_tuner.load, sample, on_miss="nearest", cache=bundle)
        print(f"nearest: a median of {median(seconds):.3f} s, and at most {max(seconds):.1f} s")
        light, seconds = timed(fe_tuner.tune, others, cache=cache)
        print(f"limit=10 at {settings.others} other sizes: {len(others)} graphs in {sum(seconds):.0f} s")
        guess, _ = timed(fe_tuner.load, sample, cache=Path(folder, "empty"))
        deep = {g: fe_tuner.tune(g, search="deep", cache=Path(folder, g.key)) for g in sample[: settings.deep]}
    report({"first guess": guess, "nearest": nearest, "limit=10": light, "deep": deep})


if __name__ == "__main__":
    main()
