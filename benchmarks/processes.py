"""Runs each side of a benchmark in new processes, by calling the benchmark's own script again with --side."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from statistics import median

Seconds = dict[str, float]  # by phase


def median_seconds(
    parser: argparse.ArgumentParser, sides: Sequence[str], run_side: Callable[[argparse.Namespace], Seconds]
) -> tuple[argparse.Namespace, dict[str, Seconds]]:
    """The settings, and each side's phases. Every side first runs once untimed, which tunes and warms the caches."""
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", help="where the plans are, or will be; by default a temporary folder")
    parser.add_argument("--side", choices=sides, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.side:
        print(json.dumps(run_side(settings)))
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:

        def run(side: str) -> Seconds:
            command = [sys.executable, *sys.orig_argv[1:], "--cache", settings.cache or folder, "--side", side]
            return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

        _, *runs = [{side: run(side) for side in sides} for _ in range(1 + settings.repeats)]
    return settings, {side: {key: median(run[side][key] for run in runs) for key in runs[0][side]} for side in sides}
