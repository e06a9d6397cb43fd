"""The table of docs/features.md, from a run of the GPU suite.

pytest -m gpu --junitxml=gpu.xml -o junit_family=legacy && PYTHONPATH=tests python -m gpu.feature_table gpu.xml
"""

import sys
from xml.etree import ElementTree

import feature_cases as cases
from support import ROOT

SHORT = dict(zip(cases.DTYPES, ("f16", "bf16", "f32", "e4m3", "e5m2")))
OPS = [*cases.PRODUCTS, *cases.ATTENTIONS]
CELLS = [
    (op, feature, dtype)
    for op in OPS
    for feature in (cases.PRODUCT_FEATURES if op in cases.PRODUCTS else cases.ATTENTION_FEATURES)
    for dtype in cases.DTYPES
]


def render(working):
    def cell(op, feature):
        return " ".join(short for dtype, short in SHORT.items() if (op, feature, dtype) in working)

    features = dict.fromkeys(feature for _, feature, _ in CELLS)
    rows = [["Feature", *(f"`{op}`" for op in OPS)], *([name, *(cell(op, name) for op in OPS)] for name in features)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def documented():
    """Whether the docs say that each cell works."""
    lines = (ROOT / "docs" / "features.md").read_text().splitlines()
    rows = {row[1].strip(): dict(zip(OPS, row[2:])) for line in lines if len(row := line.split("|")) == len(OPS) + 3}
    return {(op, name, dtype): SHORT[dtype] in rows.get(name, {}).get(op, "").split() for op, name, dtype in CELLS}


if __name__ == "__main__":
    found = ElementTree.parse(sys.argv[1]).iterfind(".//property[@name='works']")
    print(render({tuple(item.get("value").split(" | ")) for item in found}))
