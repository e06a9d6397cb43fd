"""How the cache, the workload reader and the import grow with their input. Needs no GPU.

python -m benchmarks.cache.scaling
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import fe_tuner
from fe_tuner.batch.replay import Replay
from fe_tuner.cache import open_store
from fe_tuner.cache.choose import Miss, look_up
from fe_tuner.cache.maintenance import export_bundle
from fe_tuner.cache.nearest import nearest_recipes
from fe_tuner.cache.store import entry_path
from fe_tuner.plans import tuning
from fe_tuner.search.options import Options, Restrictions

SIZES = (1_000, 10_000, 100_000)


def numbered(number):
    """A hundred batch sizes of each layer."""
    layer, batch = divmod(number, 100)
    return fe_tuner.conv((batch + 1, 64, 56, 56), (64 + layer, 64, 3, 3), padding=1, layout="nhwc")


def replayed_entry():
    """A real entry but for its serialized plan, which a replay lacks."""
    replay, graph = Replay(), numbered(31)
    platform = replay.platform._replace(kind="plan")
    return tuning.searched(graph, Options(), platform, lambda: replay.open_bench(graph, Options()))


def fill(folder, graphs, model):
    """Skips the store's sync of each file, which would take most of the run."""
    for number, graph in enumerate(graphs):
        data = model._replace(name=f"layer{number}", problem=graph.problem).encode()
        path = folder / entry_path(graph.key, data)
        path.parent.mkdir(parents=True)
        path.write_bytes(data)


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def command_s(*arguments):
    return seconds(python, "-m", "fe_tuner", *arguments)


def lookup_us(location, graphs, platform):
    def find(graph):
        assert not isinstance(look_up(open_store(location), graph, platform, Restrictions()), Miss)

    return 1e6 * median(seconds(find, graph) for graph in graphs[:: len(graphs) // 100] * 5)


def neighbours_s(location, graph, platform):
    def find():
        assert nearest_recipes(open_store(location), graph, platform)

    return seconds(find)


def measure(scratch, size, model):
    folder, bundle, workload = scratch / "cache", scratch / "plans.zip", scratch / "workload.yaml"
    graphs = [numbered(number) for number in range(size)]
    fill(folder, graphs, model)
    export_bundle(open_store(folder), bundle)
    checked = enumerate(graphs[:10_000])  # a workload's limit
    lines = (json.dumps({"name": f"layer{n}", "op": graph.op, **graph.arguments}) for n, graph in checked)
    workload.write_text("graphs:\n" + "".join(f"  - {line}\n" for line in lines))
    return {
        "look up in a folder (us)": lookup_us(folder, graphs, model.platform),
        "open a bundle, once (ms)": 1e3 * seconds(open_store, bundle),
        "look up in a bundle (us)": lookup_us(bundle, graphs, model.platform),
        "index a folder, once (s)": neighbours_s(folder, graphs[0], model.platform),
        "neighbours in a folder (ms)": 1e3 * neighbours_s(folder, graphs[-1], model.platform),
        "neighbours in a bundle (ms)": 1e3 * neighbours_s(bundle, graphs[-1], model.platform),
        "cache list (s)": command_s("cache", "list", "--cache", folder),
        "cache export (s)": command_s("cache", "export", bundle, "--cache", folder),
        "check (s)": command_s("check", workload),
    }


def main():
    model, columns = replayed_entry(), []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(measure(Path(scratch), size, model))
    print(f"{'entries or graphs':28}" + "".join(f"{size:10,}" for size in SIZES))
    for label in columns[0]:
        print(f"{label:28}" + "".join(f"{column[label]:10.2f}" for column in columns))
    print(f"\nEach command includes {command_s('--version'):.2f} s of start-up.")
    extra = median(seconds(python, "-c", "import fe_tuner") - seconds(python, "-c", "pass") for _ in range(21))
    print(f"import fe_tuner takes {1e3 * extra:.1f} ms more than bare Python.")


if __name__ == "__main__":
    # An installed package has its bytecode compiled, so the timed processes get theirs too.
    with tempfile.TemporaryDirectory() as bytecode:
        os.environ.update(PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")
        main()
