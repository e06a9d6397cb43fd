"""Cache entries from the real search on a replay, and ways to run commands and processes on them."""

import contextlib
import functools
import json
import subprocess
import textwrap

import pytest
from recorded import GRAPH, REPLAY
from support import python_command
from typer.testing import CliRunner

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.gpu.system import loader
from fe_tuner.hardware import Gpu
from fe_tuner.plans import tuning
from fe_tuner.search.options import Options

H100 = Gpu("NVIDIA H100 80GB HBM3", "9.0", 132)
A100 = Gpu("NVIDIA A100-SXM4-80GB", "8.0", 108)
PLATFORM = REPLAY.platform._replace(gpu=H100, kind="plan")
OLD_SOFTWARE = PLATFORM.software._replace(cudnn="9.0.0")


@functools.cache
def searched(**settings):
    options = Options(**settings)
    return tuning.searched(GRAPH, options, PLATFORM, lambda: REPLAY.open_bench(GRAPH, options), "layer")


def entry(graph=GRAPH, *, limit=10, needs=None, **fields):
    """As if from a GPU. `fields` replace those of the entry or of its platform, and `needs` those of its plan."""
    base = searched(limit=limit)
    platform = base.platform._replace(**{name: fields.pop(name) for name in PLATFORM._fields if name in fields})
    built = base.result.built._replace(needs=base.result.built.needs._replace(**needs or {}))
    return base._replace(problem=graph.problem, platform=platform, result=base.result._replace(built=built), **fields)


def numbered(number):
    """A different graph for each number."""
    return fe_tuner.conv((number + 1, 8, 8, 8), (8, 8, 3, 3))


def stored(folder, *entries):
    store = open_store(folder)
    for each in entries:
        store.add(each.key, each.encode())
    return store


def names(location):
    return sorted(each.name for each in open_store(location).entries())


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def workload_of(path, **graphs):
    path.write_text(json.dumps([{"name": name, "op": graph.op, **graph.arguments} for name, graph in graphs.items()]))
    return path


def installed_software():
    try:
        return loader.software()
    except fe_tuner.SetupError:
        pytest.skip("needs cuDNN to be installed")


def cli(*arguments, status=0):
    """Runs a command in this process, which is far quicker than starting one."""
    from fe_tuner.cli import app

    done = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert done.exit_code == status, done.stdout + done.stderr
    return done


def cli_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


@contextlib.contextmanager
def children(count, code, *arguments):
    """Processes that run `code` at the same moment, each with its `number`, once all have done their imports."""
    prelude = "from entries import *; number = int(sys.argv.pop()); print('ready', flush=True); input()\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for number in range(count):
            command = python_command(prelude + textwrap.dedent(code), *arguments, number)
            processes.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(processes[-1].kill)
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * count
        for process in processes:
            print(file=process.stdin, flush=True)
        yield processes


def together(count, code, *arguments):
    """What each of the processes printed."""
    with children(count, code, *arguments) as processes:
        outputs = [process.communicate(timeout=100)[0].strip() for process in processes]
    assert [process.returncode for process in processes] == [0] * count
    return outputs
