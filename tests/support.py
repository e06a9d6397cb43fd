"""Helpers that several test modules share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fe_tuner

ROOT = Path(__file__).parent.parent


def python_command(code, *arguments):
    prelude = f"import sys; sys.path[:0] = {[str(ROOT / 'tests'), str(ROOT)]!r}\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, **environment):
    """Run code in a new process, and return what it printed."""
    done = subprocess.run(
        python_command(code, *arguments), capture_output=True, text=True, env=os.environ | environment, timeout=500
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def command(*arguments, status=0, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "fe_tuner", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=500,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    return done


def command_json(*arguments, **settings):
    return json.loads(command(*arguments, "--json", **settings).stdout)


def small_convolution(random, channels=(1, 2, 3, 8), filters=(1, 4, 5, 16), groups=(1,), **choices):
    """Odd sizes and sizes of 1 are common. `random` is a random.Random, and the rest are values to draw from."""
    depth, extents = choices.get("depth"), choices.get("sizes")
    while True:
        op = random.choice(choices.get("ops", ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose"]))
        ranks = choices.get("ranks", (1, 2, 2, 3))
        rank, c, k, g = (random.choice(values) for values in (ranks, channels, filters, groups))
        sizes = [
            random.choice(extents or [1, 2, 4, 5, 8, 11, 16][: 9 - 2 * rank + 2 * (d == rank - 1)]) for d in range(rank)
        ]
        filter = [random.choice(choices.get("taps", (1, 2, 3, 5))) for _ in range(rank)]
        stride = [random.choice([1, 1, 2, 2, 3]) for _ in range(rank)]
        padding = [random.choice([0, 0, 1, 1, 2, (0, 1), (3, 1)]) for _ in range(rank)]
        if random.random() < 0.15:
            stride = filter
        if depth:
            sizes[0], filter[0], padding[0] = random.choice(depth)
        settings = {
            "stride": stride,
            "padding": padding,
            "dilation": [random.choice([1] * 7 + [2]) for _ in range(rank)],
            "dtype": random.choice(choices.get("dtypes", ["float16", "bfloat16", "float32"])),
            "layout": random.choice(choices.get("layouts", ["nchw", "nhwc"])),
        }
        x = (random.choice([1, 2, 3]), g * (k if op == "conv_transpose" else c), *sizes)
        if op == "conv_transpose":
            settings["output_padding"] = [random.randrange(step) for step in stride]
        try:
            return getattr(fe_tuner, op)(x, (g * k, c, *filter), groups=g, **settings)
        except fe_tuner.ArgumentError:
            continue


def random_convolution(random, op, dtype, layout, large=False):
    counts, sizes = [1, 2, 3, 5, 8], [1, 2, 3, 4, 5, 7, 8, 9]
    if large:
        counts, sizes = [*counts, 16, 17, 32, 64], [*sizes, 14, 17, 31]
    kind = {"ops": [op], "dtypes": [dtype], "layouts": [layout]}
    return small_convolution(random, counts, counts, [1, 1, 1, 2, 3, 8], sizes=sizes, **kind)


def random_attention(random, op, dtype, layout, large=False):
    while True:
        batch, kv_heads, sharing = random.choice([1, 2, 3]), random.choice([1, 2, 3]), random.choice([1, 1, 2, 4])
        queries, keys = (random.choice([1, 2, 7, 17] + [64, 65, 127, 197, 256] * large) for _ in range(2))
        size = random.choice([8, 16] + [40, 64, 64, 128] * large)
        value_size = random.choice([size, size, size, 8, 32])
        keys = random.choice([keys, keys, queries])
        settings = {"causal": random.choice([False, "top_left", "bottom_right"]), "scale": random.choice([None, 0.2])}
        if op == "sdpa":
            settings["stats"] = random.random() < 0.5
        shapes = (batch, kv_heads * sharing, queries, size), (batch, kv_heads, keys, size)
        try:
            return getattr(fe_tuner, op)(*shapes, (*shapes[1][:3], value_size), dtype=dtype, layout=layout, **settings)
        except fe_tuner.ArgumentError:
            continue
