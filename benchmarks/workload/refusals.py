"""How long `fe-tuner check` takes to refuse the worst files within the size limit, and in how much memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from fe_tuner.workload.document import MOST_GRAPHS
from fe_tuner.workload.syntax import LARGEST_FILE_BYTES

BAD_SHAPE = "- {op: matmul, a: [8, 8], b: [9, 9]}\n"
BAD_KEY = "- {op: matmul, a: [8, 8], b: [8, 8], casual: true}\n"


def filled(piece: str, start: str = "", end: str = "") -> str:
    return start + piece * ((LARGEST_FILE_BYTES - len(start) - len(end)) // len(piece)) + end


def products(count: int) -> str:
    return "".join(f"- {{op: matmul, a: [{rows}, 8], b: [8, 8]}}\n" for rows in range(1, count + 1))


def convolutions(count: int) -> str:
    return "".join(f"- {{name: c{n}, op: conv, x: [{n}, 8, 9, 9], w: [8, 8, 3, 3]}}\n" for n in range(1, count + 1))


def swept(last_dtype: str) -> str:
    axes = f"batch: {list(range(1, 5001))}, limit: {list(range(10))}, dtype: [float16, {last_dtype}]"
    return f"- {{name: a, op: sdpa, q: [1, 2, 4, 8], dropout: 0.1, sweep: {{{axes}}}}}\n"


FILES: dict[str, Callable[[], str]] = {
    "Empty graphs": lambda: filled("{}, ", "[", "]"),
    "Empty documents": lambda: filled("---\n"),
    "Empty lines": lambda: filled("\n"),
    "Comments": lambda: filled("#\n"),
    "One list of numbers": lambda: filled("1,", "[", "]"),
    "Many lists of numbers": lambda: filled("[" + "1," * 1000 + "],", "[", "]"),
    "Many empty lists": lambda: filled("[" + "[]," * 1000 + "],", "[", "]"),
    "Many long axes": lambda: filled("- {sweep: {batch: [" + "1," * 9000 + "]}}\n"),
    "Many long shapes": lambda: filled("- {op: conv, x: [" + "1," * 9000 + "]}\n"),
    "Anchors": lambda: filled("[" + "&a 1," * 1000 + "],", "anchors: [", "]"),
    "Unknown keys": lambda: filled("- {" + ", ".join(f"key{n}: 1" for n in range(900)) + "}\n"),
    "Too many graphs": lambda: products(190_000),
    "Every graph wrong": lambda: BAD_SHAPE * MOST_GRAPHS,
    "A sweep that is wrong in one value": lambda: swept("float32"),
    "A bracket left open after the most graphs": lambda: convolutions(MOST_GRAPHS) + "- [",
    "A wrong key in the last of the most graphs": lambda: convolutions(MOST_GRAPHS - 1) + BAD_KEY,
    "A wrong shape in the last of the most graphs": lambda: convolutions(MOST_GRAPHS - 1) + BAD_SHAPE,
    "A wrong shape after the largest sweep": lambda: swept("bfloat16").replace("[1, 2, 3,", "[2, 3,") + BAD_SHAPE,
}


def refusal(path: Path) -> tuple[float, float]:
    """The command's seconds, and its most megabytes."""
    started = time.perf_counter()
    command = subprocess.Popen([sys.executable, "-m", "fe_tuner", "check", path], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(command.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 2, "the file was not refused"
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    print("| File | MiB | Seconds | MB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "workload.yaml"
        for name, text in FILES.items():
            size = path.write_text(text())
            assert size <= LARGEST_FILE_BYTES
            seconds, megabytes = refusal(path)
            print(f"| {name} | {size / 2**20:.1f} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
