"""Workload files, as people write them and get them wrong."""

import inspect
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, run_python

from benchmarks.workload.editors_schema import json_schema
from fe_tuner import ArgumentError, conv, conv_dgrad, conv_wgrad, sdpa, sdpa_backward
from fe_tuner.ops import BUILDERS
from fe_tuner.plans.preloaded import Buckets
from fe_tuner.search.options import Options
from fe_tuner.workload.reader import read_workloads
from fe_tuner.workload.schema import Settings

STEM = "  - {name: stem, op: conv, x: [32, 3, 224, 224], w: [64, 3, 7, 7], padding: 3, layout: nhwc}\n"
ATTENTION = """\
  - name: attention
    op: sdpa
    q: [1, 32, 2048, 128]
    causal: true
    scale: 0.001
    dtype: bfloat16
    max_workspace: 2147483648
    budget: 30
"""
CLEAN = f"graphs:\n{STEM}{ATTENTION}"
DATA = yaml.safe_load(CLEAN)
EXPECTED = [
    ("stem", conv((32, 3, 224, 224), (64, 3, 7, 7), padding=3, layout="nhwc").key, Options()),
    (
        "attention",
        sdpa((1, 32, 2048, 128), causal=True, scale=0.001, dtype="bfloat16").key,
        Options(max_workspace=2**31, budget=30),
    ),
]
X, W = (1, 8, 8, 8), (8, 8, 3, 3)
SMALL = "op: conv, x: [1, 8, 8, 8], w: [8, 8, 3, 3]"


@pytest.fixture
def read(tmp_path):
    def read(text, **overrides):
        (tmp_path / "w.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_workloads([tmp_path / "w.yaml"], overrides)

    return read


@pytest.fixture
def faults(read, tmp_path):
    def faults(text):
        with pytest.raises(ArgumentError) as caught:
            read(text)
        return str(caught.value).replace(f"{tmp_path}/", "").splitlines()

    return faults


def respelt(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


SPELLINGS = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": respelt("\n", "\r\n"),
    "cr": respelt("\n", "\r"),
    "comments": "# café\n" + respelt("\n", "  # why\n\n"),
    "trailing tabs": respelt("\n", "\t \n\t  \n"),
    "no-break spaces": respelt(" ", "\xa0"),
    "merge key": "base: &base {op: conv, padding: 9}\n" + respelt("op: conv", "<<: *base"),
    "anchor in a key like ours": "conv_defaults: &c {op: conv}\n" + respelt("op: conv", "<<: [*c]"),
    "alias": "shapes: [&x [32, 3, 224, 224]]\n" + respelt("[32, 3, 224, 224]", "*x"),
    "documents": f"---\ngraphs:\n{STEM}---\n---\n{ATTENTION}...\n",
    "json": json.dumps(DATA, separators=(",", ":")),
    "json with tabs": json.dumps({"$schema": "workload.schema.json", "format": 1} | DATA, indent="\t"),
    "bare list": STEM + ATTENTION,
    "upper case": CLEAN.upper().replace("STEM", "stem").replace("ATTENTION", "attention"),
    "hyphens": respelt("max_workspace", "max-workspace"),
    "exponent": respelt("0.001", "1e-3"),
    "quoted numbers": re.sub(r"\b\d[\d.]*", r'"\g<0>"', CLEAN),
    "yes": respelt("true", "yes"),
    "crosses": respelt("[32, 3, 224, 224]", "32x3x224x224").replace("[1, 32, 2048, 128]", "1 \xd7 32 X 2048 x 128"),
    "tuples": respelt("[", "(").replace("]", ")"),
    "tuple last in braces": respelt("padding: 3, layout: nhwc", "layout: nhwc, padding: ((3, 3), 3)"),
    "torch.Size": respelt("[1, 32, 2048, 128]", "torch.Size([1, 32, 2048, 128])"),
    "python tags": respelt("q: [", "q: !!python/tuple ["),
    "units": respelt("2147483648", "2GiB").replace("30", "30s"),
    "same": respelt("padding: 3", "padding: same"),
    "other names": respelt("bfloat16", "bf16").replace("nhwc", "channels_last").replace("conv", "Conv2d"),
    "nulls": CLEAN + "    k: null\n    v: None\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_graphs(read, spelling):
    assert [(item.name, item.graph.key, item.options) for item in read(SPELLINGS[spelling])] == EXPECTED


@pytest.mark.parametrize("name", ["no", "1e3", "007", "layer 1/é", "\U0001f600", "(a)"])
def test_a_name_stays_as_written(read, name):
    assert read(f"- {{name: {name}, {SMALL}}}")[0].name == name
    assert read(json.dumps([DATA["graphs"][0] | {"name": name}]))[0].name == name


def test_one_pair_of_padding_is_not_two_dimensions(read, faults):
    [item] = read("{op: conv, x: [1, 8, 8], w: [8, 8, 3], padding: '((1, 2),)'}")
    assert item.graph == conv((1, 8, 8), (8, 8, 3), padding=[(1, 2)])
    assert "one item per spatial dimension" in faults(f"{{{SMALL}, padding: '((1, 2),)'}}")[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (respelt("causal", "casual"), "6: graph 'attention': unknown key 'casual'; did you mean 'causal'"),
        (respelt("sdpa", "spda"), "4: graph 'attention': op must be one of .* did you mean 'sdpa'"),
        (respelt("scale: 0.001", "Causal: no"), "7: graph 'attention': 'causal' is given twice, first on line 6"),
        (respelt("name: attention", "name: stem"), "3: graph 'stem': the name 'stem' is taken by the graph on line 2"),
        (respelt("    scale", "\tscale"), "7: the file is indented with a tab; YAML needs spaces"),
        (respelt("2048, 128", "2048, 100"), r"5: graph 'attention': q\[3\].* must be a multiple of 8"),
        (respelt("0.001", "-1"), "7: graph 'attention': scale must lie between"),
        (respelt("causal: true", "causal: left"), "6: graph 'attention': causal.* must be one of"),
        (respelt("budget: 30", "budget: soon"), "10: graph 'attention': budget must be a time such as"),
        (respelt("budget: 30", "k: []"), "10: graph 'attention': k must be a shape"),
        (respelt("budget: 30", "stride: 2"), "3: graph 'attention': sdpa takes no stride"),
        (respelt("budget: 30", "batch: 2"), "10: graph 'attention': batch is an axis; write it as sweep"),
        (CLEAN + "    sweep:\n      batch: [1]\n      dtyp: [fp16]", "13: .* in sweep, .* did you mean 'dtype'"),
        (CLEAN + "    sweep: {batch: []}", "11: .* batch has no values"),
        (CLEAN + "    sweep: {pass: fwd, passes: bwd}", "11: .* pass is given twice"),
        (CLEAN + "    sweep: {kv_len: [2048, 64]}", r"3: .* at \[kv_len=64\]: causal=True is ambiguous"),
        (CLEAN + "    buckets: {dtype: [fp16]}", "11: .* buckets take batch"),
        (respelt("padding: 3", "padding:3"), "2: graph 'stem': .* put a space after the colon"),
        (respelt("padding: 3", "padding: 3, 3"), r"2: graph 'stem': .* in \[brackets\]"),
        (respelt(", w: [64, 3, 7, 7]", ""), "2: graph 'stem': conv needs w"),
        (respelt("op: conv, ", ""), "2: graph 'stem': op is missing"),
        (respelt("[32, 3, 224, 224]", "(32, 3"), r"2: the file has a '\(' that is never closed"),
        (respelt("graphs:", "grahps:"), "1: unknown key 'grahps'; did you mean 'graphs'"),
        ("default: &unused {limit: 1}\n" + CLEAN, "1: unknown key 'default'; did you mean 'defaults'"),
        ("defaults: {limit: 1}\n---\n" + CLEAN, "1: .* defaults do not pass a '---'"),
        ("format: 2\n" + CLEAN, "1: the file is not of format 1"),
        (f"```yaml\n{CLEAN}```", "1: the file has a Markdown fence"),
        ('{\n// why\n"graphs": []}', "2: the file has a comment that starts with a slash"),
        ("// why\n" + json.dumps(DATA, indent=1), "1: the file has a comment that starts with a slash"),
        ('{\n\t"graphs": [}', "2: the file is not valid YAML"),
        (respelt("sdpa", "sd\x01pa"), "4: the file is not plain text"),
        (b"\n# caf\xe9\n", "2: the file is not valid utf-8 text; save it as UTF-8"),
        ("a: [\u2028\u2028\u2028}", r"\d+: the file is not valid YAML"),
        ("&a [*a]", r"1: the file uses the alias \*a before"),
        ("# nothing", " the file has no graphs"),
        (f"- {{{SMALL}, buckets: {{batch: [1]}}}}", "1: a graph with buckets needs a name"),
        (f"- {{name: '', {SMALL}, buckets: {{batch: [1]}}}}", "1: .*a graph with buckets needs a name"),
    ],
)
def test_a_fault_gives_its_place_and_the_fix(faults, text, message):
    [fault] = faults(text)
    assert re.match(f"w.yaml:{message}", fault), fault


def test_all_faults_of_all_files_come_at_once(tmp_path):
    first, second = tmp_path / "first.yaml", tmp_path / "missing.yaml"
    first.write_text(respelt("[64, 3,", "[64, 4,").replace("causal", "casual").replace("bfloat16", "int4") + STEM)
    with pytest.raises(ArgumentError) as caught:
        read_workloads([first, second])
    places = [line.split(": ")[0] for line in str(caught.value).splitlines()]
    assert places == [*(f"{first}:{line}" for line in (2, 6, 8, 11)), str(second)]
    assert "the name 'stem' is taken" in str(caught.value)


def test_defaults_a_sweep_and_buckets_together(read):
    items = read("""
defaults: {dtype: float16, layout: nhwc, limit: 10}
graphs:
  - {name: stem, op: conv, x: [32, 3, 224, 224], w: [64, 3, 7, 7], stride: 2, padding: 3}
  - name: prefill
    op: sdpa
    q: [1, 32, 2048, 128]
    k: [1, 8, 2048, 128]
    causal: true
    layout: bshd
    sweep: {batch: [1, 8], dtype: [float16, bfloat16]}
  - {name: decode, op: sdpa, q: [1, 32, 1, 128], k: [1, 8, 512, 128], layout: bshd,
     buckets: {batch: [1, 8], kv_len: [512, 4096]}}
""")
    expected = {"stem": conv((32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3, layout="nhwc")}
    for batch in (1, 8):
        for dtype in ("float16", "bfloat16"):
            graph = sdpa((batch, 32, 2048, 128), (batch, 8, 2048, 128), causal=True, dtype=dtype, layout="bshd")
            expected[f"prefill[batch={batch},dtype={dtype}]"] = graph
        for length in (512, 4096):
            graph = sdpa((batch, 32, 1, 128), (batch, 8, length, 128), lengths=True, layout="bshd")
            expected[f"decode[batch={batch},kv_len={length}]"] = graph
    assert {item.name: item.graph for item in items} == expected


def test_the_shipped_and_documented_workloads_read(read):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/workloads.md").read_text(), re.DOTALL)
    assert blocks and all(read(block) for block in blocks)
    assert len(read_workloads([ROOT / "configs/resnet50.yaml"])) == 69
    assert all(read_workloads([path]) for path in ROOT.glob("configs/*.yaml"))


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("passes: [fwd, dgrad]", {"pass=forward": conv(X, W), "pass=dgrad": conv_dgrad(X, W)}),
        ("op: conv_wgrad", {"op=conv_wgrad": conv_wgrad(X, W)}),
        ("dtype: [fp16, HALF]", {"dtype=float16": conv(X, W)}),
        ("stride: [2, [1, 2]]", {"stride=2": conv(X, W, stride=2), "stride=1x2": conv(X, W, stride=(1, 2))}),
        ("w: [(8, 8, 1, 1), 8x8x3x3]", {"w=8x8x1x1": conv(X, (8, 8, 1, 1)), "w=8x8x3x3": conv(X, W)}),
        (
            "padding: [[[1, 2], 3], [1, [2, 3]]]",
            {"padding=1+2x3": conv(X, W, padding=[(1, 2), 3]), "padding=1x2+3": conv(X, W, padding=[1, (2, 3)])},
        ),
    ],
)
def test_sweeps_of_a_convolution(read, sweep, expected):
    items = read(f"- {{name: a, {SMALL}, sweep: {{{sweep}}}}}")
    assert [(item.name, item.graph) for item in items] == [(f"a[{label}]", graph) for label, graph in expected.items()]


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("seq_len: 7", sdpa((1, 2, 7, 8), stats=True)),
        ("q_len: 7", sdpa((1, 2, 7, 8), (1, 2, 4, 8), stats=True)),
        ("kv_len: 7", sdpa((1, 2, 4, 8), (1, 2, 7, 8), stats=True)),
        ("pass: backward", sdpa_backward((1, 2, 4, 8))),
    ],
)
def test_sweeps_of_attention(read, sweep, expected):
    [item] = read(f"- {{op: sdpa, q: [1, 2, 4, 8], stats: true, sweep: {{{sweep}}}}}")
    assert item.graph == expected


def test_the_order_of_axes_means_nothing(read):
    text = "- {name: a, op: sdpa, q: [1, 2, 4, 8], buckets: {%s, %s}}"
    axes = ("batch: [1, 2]", "kv_len: [8, 16]")
    assert read(text % axes) == read(text % axes[::-1])


def test_unnamed_graphs_merge_only_if_equal(read):
    items = read("".join(f"- {{{SMALL}, deterministic: {flag}}}\n" for flag in ("no", "yes", "no", "yes")))
    assert [item.options.deterministic for item in items] == [False, True]
    assert items[0].name == f"conv-{conv(X, W).key[:8]}" != items[1].name


def test_a_default_applies_where_it_can(read):
    items = read(f"""
defaults: {{layout: nhwc, dtype: float32, padding: 1, causal: true, limit: 3, tf32: false}}
graphs: [{{{SMALL}}}, {{op: sdpa, q: [1, 2, 4, 8], limit: 0}}]
---
- {{{SMALL}}}
""")
    assert [(item.graph, item.options) for item in items] == [
        (conv(X, W, padding=1, layout="nhwc", dtype="float32"), Options(limit=3, tf32=False)),
        (sdpa((1, 2, 4, 8), causal=True), Options(limit=0)),
        (conv(X, W), Options()),
    ]


def test_a_default_axis_applies_where_it_can(read):
    items = read(f"""
defaults: {{sweep: {{dtype: [bfloat16, float32], seq_len: [16]}}}}
graphs:
  - {{name: a, {SMALL}}}
  - {{name: b, {SMALL}, dtype: float16}}
  - {{name: c, op: sdpa, q: [1, 2, 4, 8]}}
  - {{name: d, op: sdpa, q: [1, 2, 4, 8], buckets: {{kv_len: [8]}}}}
---
defaults: {{sweep: {{op: [conv, conv_wgrad]}}}}
graphs: [{{name: e, x: [1, 8, 8, 8], w: [8, 8, 3, 3]}}]
""")
    assert [item.name for item in items] == [
        *("a[dtype=bfloat16]", "a[dtype=float32]", "b", "c[dtype=bfloat16,seq_len=16]", "d[dtype=bfloat16,kv_len=8]"),
        *("e[op=conv]", "e[op=conv_wgrad]"),
    ]


def test_overrides_replace_the_files_options(read):
    text = f"[{{{SMALL}, limit: 3, budget: 1, dtype: float32}}, {{{SMALL}}}]"
    first, second = read(text, limit=0, budget=None, max_workspace="1KiB", tf32=False)
    assert first.options == Options(limit=0, budget=1, max_workspace=1024, tf32=False)
    assert second.options == Options(limit=0, max_workspace=1024)
    with pytest.raises(ArgumentError, match="limit must be at least 0"):
        read(text, limit=-1)


def test_a_family_gives_the_smallest_bucket_that_fits(read, faults):
    items = read("- {name: a, op: sdpa, q: [1, 2, 1, 8], buckets: {kv_len: [4096, 512], batch: [1, 8]}}")
    family = Buckets(items)
    for request, bucket in {(1, 0): (1, 512), (1, 512): (1, 512), (2, 513): (8, 4096), (17, 4097): (32, 8192)}.items():
        assert family.fit({"kv_len": request[1], "batch": request[0]}) == tuple(zip(("batch", "kv_len"), bucket))
    assert all(items[0].resized(dict(family.fit(dict(item.bucket)))) == item for item in items)
    with pytest.raises(ArgumentError, match="selected by batch, kv_len, not by batch"):
        family.fit({"batch": 1})
    with pytest.raises(ArgumentError, match="batch must be an integer"):
        family.fit({"batch": 1.5, "kv_len": 1})
    assert "conv takes no kv_len" in faults(f"- {{name: a, {SMALL}, buckets: {{kv_len: [8]}}}}")[0]


def numbers(count):
    return str(list(range(1, count + 1)))


def chain(count, copies):
    links = (f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * copies)}]\n" for i in range(1, count + 1))
    return f"a0: &a0 [1]\n{''.join(links)}graphs: [{{op: conv, x: *a{count}}}]"


def aliased(value, graph, count):
    return f"base: &a {value}\ngraphs: [{', '.join([graph] * count)}]"


EXCESSES = [
    ("#" * (8 * 2**20 + 1), "limit of 8 MiB"),
    ("[" * 10**6, "limit of 32 levels"),
    ("- " * 10**6, "limit of 32 levels"),
    (chain(1200, 1), "limit of 32 levels"),
    (chain(12, 9), "limit of 1,000,000 values"),
    (aliased("n" * 10**6, f"{{name: *a, {SMALL}, sweep: {{batch: {numbers(9000)}}}}}", 1), "1,000 characters"),
    (aliased(numbers(1000), f"{{{SMALL}, sweep: {{batch: *a, limit: *a, groups: *a}}}}", 1), "100,000 graphs"),
    (aliased(numbers(1000), f"{{{SMALL}, sweep: {{limit: *a}}, buckets: {{batch: *a}}}}", 1), "100,000 graphs"),
    (aliased(numbers(5000), f"{{{SMALL}, sweep: {{batch: *a}}}}", 150), "100,000 graphs"),
    (f"defaults: {{sweep: {{batch: {numbers(1000)}}}}}\n" + aliased(f"{{{SMALL}}}", "*a", 9000), "100,000 graphs"),
    (aliased(numbers(20_000), f"{{{SMALL}, sweep: {{dtype: [], batch: *a}}}}", 1), "axis over the limit of 10,000"),
    (aliased(numbers(20_000), "{op: conv, x: *a}", 40), "x must be a shape"),
    (f"- {{{SMALL}}}\n" * 100_001, "is over the limit of 100,000 graphs"),
    (json.dumps({f"key{i}": 1 for i in range(100_000)}), "limit of 1,000 keys"),
    (aliased(json.dumps({f"key{i}": 1 for i in range(900)}), "*a", 500), "over 1,000 faults"),
    ("---\n" * 10**6, "limit of 100,000 documents"),
    ("[[" + "1," * 10**6 + "]]", "limit of 200,000 values"),
    ("a: 1\n" * 10**6, "limit of 1,000 keys"),
    ("#" + " " * 10**6 + "x\t\n", "has no graphs"),
]


@pytest.mark.parametrize("case", range(len(EXCESSES)))
def test_an_excess_is_refused_before_it_is_expanded(tmp_path, case):
    """The caps are on processor time and memory. Without the limit, each file would take many times as much."""
    text, message = EXCESSES[case]
    (tmp_path / "w.yaml").write_text(text)
    code = """
        import resource
        from fe_tuner import ArgumentError
        from fe_tuner.workload.reader import read_workloads
        resource.setrlimit(resource.RLIMIT_DATA, (300 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (4, 4))
        try:
            read_workloads(sys.argv[1:])
        except ArgumentError as error:
            print(error)
    """
    output = run_python(code, tmp_path / "w.yaml")
    assert message in output and len(output) < 50_000


KEYS = [*(field.alias or name for name, field in Settings.model_fields.items()), "sweep", "buckets", "<<", "graphs"]
WORDS = ["sdpa", "conv_transpose", "same", "true", "float32", "bshd", "wgrad", "1x2", "(1,", ")", "1e999", "9" * 400]
scalars = st.none() | st.integers(-1, 9) | st.floats() | st.sampled_from(WORDS) | st.text(max_size=4)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=6
)
mappings = st.dictionaries(st.sampled_from(KEYS), values, max_size=2)
SCRAPS = [*"[]{}(),:-?!|>'\"#\n\t\\\0\x85 x0", "&a ", "*a", "<<: ", "---\n", "\\ud800", "sweep: ", "defaults: "]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "w.yaml"


def assert_read_or_refused(path, data):
    path.write_bytes(data)
    try:
        items = read_workloads([path])
    except ArgumentError as error:
        assert str(error).startswith(f"{path}:")
    else:
        assert len({item.name for item in items}) == len(items) > 0


@settings(max_examples=200)
@given(st.sampled_from(DATA["graphs"]), st.sampled_from(["graph", "sweep", "buckets", "defaults", "axes"]), mappings)
def test_any_values_are_read_or_refused(scratch, graph, place, fields):
    defaults = {"defaults": fields, "axes": {"sweep": fields}}.get(place)
    own = {} if defaults is not None else fields if place == "graph" else {place: fields}
    assert_read_or_refused(scratch, json.dumps({"defaults": defaults, "graphs": [graph | own]}).encode())


@settings(max_examples=300)
@given(
    st.sampled_from(list(SPELLINGS.values())),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9), st.sampled_from(SCRAPS)), min_size=1, max_size=3),
)
def test_any_edit_is_read_or_refused(scratch, text, edits):
    data = text.encode() if isinstance(text, str) else text
    for start, length, scrap in edits:
        data = data[:start] + scrap.encode() + data[start + length :]
    assert_read_or_refused(scratch, data)


def test_a_file_can_give_every_argument_and_option():
    parameters = {name for builder in BUILDERS.values() for name in inspect.signature(builder).parameters}
    assert parameters | set(Options._fields) <= set(Settings.model_fields)


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/workload.schema.json").read_text())
    assert published == json_schema(), "run: python -m editors_schema > docs/workload.schema.json"


def test_a_prologue_and_slices_serve_every_batch_and_only_the_forward_pass(read):
    items = read("""\
name: dense
op: conv
x: [1, 8, 8, 8]
w: [8, 8, 3, 3]
prologue: leaky_relu(x * s, 0.1)
operands: {s: channel}
residual: true
x_strides: (1536, 64, 8, 1)
other_strides: {residual: [576, 36, 6, 1]}
sweep: {batch: [4], pass: [forward, dgrad]}
""")
    slices = {"x_strides": (1536, 64, 8, 1), "other_strides": {"residual": (576, 36, 6, 1)}}
    prologue = {"prologue": "leaky_relu(x * s, 0.1)", "operands": {"s": "channel"}}
    shapes = (4, 8, 8, 8), W
    assert [item.graph for item in items] == [conv(*shapes, **prologue, **slices, residual=True), conv_dgrad(*shapes)]
    with pytest.raises(ArgumentError, match="other_strides must be a mapping such as"):
        read(f"{{{SMALL}, other_strides: [1, 2]}}")
