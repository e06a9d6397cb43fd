"""The graphs that a run of a model asked for, and their workload file."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ...errors import ArgumentError
from ...files import write_output
from ...ops import Graph
from ...search.options import Options
from ...workload.misses import graph_line


class Skipped(NamedTuple):
    module: str
    function: str
    reason: str


class Trace:
    """The `graphs` of a model and their `counts`, by name. `skipped` has the other calls, with their reasons."""

    def __init__(self) -> None:
        self.graphs: dict[str, Graph] = {}
        self.counts: Counter[str] = Counter()
        self.skipped: list[Skipped] = []
        self._names: dict[tuple[Graph, Options], str] = {}

    def _add(self, module: str, pass_name: str, graph: Graph, options: Options) -> None:
        if (graph, options) not in self._names:
            suffix = "" if pass_name == "forward" else f"[pass={pass_name}]"
            names = (f"{module}/{n}{suffix}" if n > 1 else module + suffix for n in range(1, len(self.graphs) + 2))
            name = self._names[graph, options] = next(name for name in names if name not in self.graphs)
            self.graphs[name] = graph
        self.counts[self._names[graph, options]] += 1

    def _skip(self, module: str, function: str, reason: str) -> None:
        if (skipped := Skipped(module, function, reason)) not in self.skipped:
            self.skipped.append(skipped)

    def __repr__(self) -> str:
        """The workload file."""
        lines = ["# Traced from a PyTorch model. Tune it with: fe-tuner tune FILE", "graphs:"]
        for (graph, options), name in self._names.items():
            lines.append(f"{graph_line(name, graph, options)}  # calls: {self.counts[name]}")
        for module, function, reason in self.skipped:
            lines.append(f"# Skipped {function} in {json.dumps(module)}: {json.dumps(reason)}")
        return "\n".join(lines) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"path must be the path of a file, not {path!r}")
        write_output(Path(path).expanduser(), repr(self).encode(), Path.is_file, f"{path} exists, and is not a file")
