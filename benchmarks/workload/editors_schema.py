"""The JSON Schema of workload files: python -m benchmarks.workload.editors_schema > docs/workload.schema.json"""

import json
from typing import Any

from fe_tuner.workload.expand import BUCKET_AXES, WORDS
from fe_tuner.workload.reader import FORMAT
from fe_tuner.workload.schema import AXES_ONLY, NULLABLE, Settings

# The model takes these as text or as lists, and an editor sees them as YAML types them.
_OTHER_TYPES = {
    **dict.fromkeys(("x", "w", "q", "k", "v", "stride", "output_padding", "dilation", "scale"), "string"),
    **dict.fromkeys(("a", "b", "mask", "bias", "window", "dropout", "negative_slope"), "string"),
    **dict.fromkeys(("name", "budget", "max_workspace"), "number"),
}


def _value(key: str, field: dict[str, Any]) -> dict[str, Any]:
    """The model's titles and defaults are placeholders, and are left out."""
    forms = field.get("anyOf") or [
        {name: field[name] for name in ("type", "items", "additionalProperties") if name in field}
    ]
    if key in _OTHER_TYPES:
        forms = [*forms, {"type": _OTHER_TYPES[key]}]
    if key in NULLABLE:
        forms = [*forms, {"type": "null"}]
    # Words are offered and not enforced, since they may be in any letter case.
    examples = {"examples": list(dict.fromkeys(WORDS[key].values()))} if key in WORDS else {}
    return {"description": field["description"], **({"anyOf": forms} if len(forms) > 1 else forms[0]), **examples}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/definitions/{name}"}


def _mapping(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def json_schema() -> dict[str, Any]:
    values = {key: _value(key, field) for key, field in Settings.model_json_schema()["properties"].items()}
    axes = {key: {"anyOf": [{"type": "array", "items": _ref(key)}, _ref(key)]} for key in values if key != "name"}
    settings = {key: _ref(key) for key in (*axes, "sweep", "buckets") if key not in AXES_ONLY}
    sections = {
        "sweep": _mapping(axes | {"passes": axes["pass"]}),
        "buckets": _mapping({key: axes[key] for key in BUCKET_AXES}),
        "defaults": _mapping(settings),
        "graph": _mapping({"name": _ref("name")} | settings),
        "graphs": {"type": "array", "items": _ref("graph")},
    }
    header = {"format": {"enum": [int(FORMAT), FORMAT]}, "defaults": _ref("defaults"), "graphs": _ref("graphs")}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"fe_tuner workload, format {FORMAT}",
        # Other keys beside `graphs` may hold anchors.
        "anyOf": [{"type": "object", "properties": header, "required": ["graphs"]}, _ref("graphs"), _ref("graph")],
        "definitions": sections | values,
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
