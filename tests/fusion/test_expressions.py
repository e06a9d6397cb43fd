"""An epilogue's text: what it may say, which key it gets, and how a plan takes its operands."""

import itertools
import json
import pickle
from random import Random

import pytest
from feature_cases import random_epilogue, random_expression
from hypothesis import given, strategies

import fe_tuner
from fe_tuner import ArgumentError
from fe_tuner.batch.work import jobs_for
from fe_tuner.fusion.expression import text
from fe_tuner.fusion.syntax import parse
from fe_tuner.ops import rebuild
from fe_tuner.ops.host_values import host_bytes
from fe_tuner.search.options import Options
from fe_tuner.workload.misses import graph_line
from fe_tuner.workload.reader import read_workloads

SNAKE = "y + sin(a * y)**2 / a + skip"


def conv(epilogue=None, dtype="float16", **operands):
    return fe_tuner.conv((4, 6, 9), (8, 6, 3), dtype=dtype, epilogue=epilogue, operands=operands)


def short(**settings):
    return fe_tuner.conv((4, 6, 9), (8, 6, 3), **settings)


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_a_plan_takes_each_kind_of_operand_in_the_mappings_order():
    graph = conv("y * e + s - c / f * n", e="element", s="sample", n="scalar", c="Channel", f="float32 channel")
    assert [(tensor.name, tensor.shape, tensor.dtype) for tensor in graph.inputs[2:]] == [
        ("e", (4, 8, 7), "float16"),
        ("s", (4, 8), "float16"),
        ("n", (1,), "float32"),
        ("c", (8,), "float16"),
        ("f", (8,), "float32"),
    ]
    assert host_bytes(graph.inputs[4], -2) == b"\0\0\0\xc0"


def test_a_tuple_gives_several_outputs():
    for source in ("y, relu(y)", "(y, relu(y))"):
        first, second = conv(source).outputs
        assert second == first._replace(name="y2") and first == short().outputs[0]
    assert conv("relu(y),").key == short(activation="relu").key


def test_names_and_spacing_are_no_part_of_a_key():
    graph = conv(SNAKE, a="channel", skip="element")
    assert conv(" (y+sin( alpha*y )** 2.0\n /alpha)+x", alpha="channel", x="element").key == graph.key
    assert graph.anonymous.arguments["epilogue"] == "y + sin(a1 * y) ** 2 / a1 + a2"
    assert graph.key == "1b1075ba56e0db7df1ff74ec6e3335894ff7d00aa2d1aa57a9fb3a3da91eb86a"
    others = [conv(SNAKE, skip="element", a="channel"), conv(SNAKE, a="scalar", skip="element")]
    others.append(conv(SNAKE.replace("2", "3"), a="channel", skip="element"))
    assert len({each.key for each in (graph, *others)}) == 4


def test_the_key_has_the_order_of_the_operands_after_json_has_sorted_them():
    graph = conv("y * z - b", z="element", b="channel")
    assert rebuild(json.loads(json.dumps(graph.problem, sort_keys=True))) == graph.anonymous


@pytest.mark.parametrize("seed", range(40))
def test_an_expression_that_flags_can_say_has_their_key_and_their_operands(seed):
    random = Random(seed)
    graph = short(**random_epilogue(random, ("channel_scale", "sample_bias")))
    flags, kinds = graph.arguments, {"bias": "channel", "channel_scale": "channel", "sample_bias": "sample"}
    kinds |= {"residual": "element"} | ({"bias": "float32 channel"} if "bias_dtype" in flags else {})
    terms = [random.choice(["y * my_channel_scale", "my_channel_scale * y"]) if "channel_scale" in flags else "y"]
    terms += [
        f"my_{name}" for name in ("bias", "sample_bias", "residual")[: 3 - ("residual_last" in flags)] if name in flags
    ]
    source = " + ".join(random.sample(terms, len(terms)))
    if activation := flags.get("activation"):
        source = f"{activation}({source}{', 0.2' * (activation == 'leaky_relu')})"
    source = (
        random.choice(["{} + my_residual", "my_residual + {}"]).format(source) if "residual_last" in flags else source
    )
    written = conv(source, **{f"my_{name}": kind for name, kind in kinds.items() if name in flags})
    assert written.key == graph.key and written.anonymous == graph
    assert [t._replace(name=t.name.removeprefix("my_")) for t in written.inputs] == list(graph.inputs)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("y", {}),
        ("sigmoid(y) * y", {"activation": "silu"}),
        ("swish(y)", {"activation": "silu"}),
        ("leaky_relu(y)", {"activation": "leaky_relu"}),
        ("leaky_relu(y, 1 / 4)", {"activation": "leaky_relu", "negative_slope": 0.25}),
    ],
)
def test_other_spellings_of_a_short_form(source, settings):
    assert conv(source).key == short(**settings).key


@pytest.mark.parametrize(
    "source",
    ["y + b + b", "relu(y) + b", "(y + b) * b", "y - b", "relu(relu(y + b))", "leaky_relu(y + b, 2)", "y + y + b"],
)
def test_what_flags_cannot_say_keeps_its_meaning(source):
    assert conv(source, b="channel").arguments["epilogue"] == source


def test_two_operands_that_a_call_could_not_tell_apart_are_never_swapped():
    listed = conv("y * s + b", "float32", s="channel", b="channel")
    assert names(listed.inputs) == ["x", "w", "s", "b"] and listed.key != short(bias=True, channel_scale=True).key
    assert rebuild(listed.problem).key == listed.key
    assert conv("y * s + b", "float32", b="channel", s="channel").arguments["channel_scale"]


def test_an_operand_may_be_named_like_another_tensor():
    graph = fe_tuner.matmul(
        (4, 8), (8, 8), epilogue="sin(y * a + b - b_) * out", operands=dict.fromkeys(["a", "b", "b_", "out"], "channel")
    )
    assert names(graph.inputs) == ["a", "b", "a_", "b__", "b_", "out_"]
    norm = fe_tuner.group_norm((2, 4, 4), groups=2, epilogue="y + bias", operands={"bias": "channel"})
    assert names(norm.inputs) == ["x", "weight", "bias", "bias_"]
    assert names(norm.anonymous.inputs) == ["x", "weight", "bias", "a1"]


@pytest.mark.parametrize("seed", range(30))
def test_the_printed_words_build_the_same_graph(seed):
    graph = short(**random_expression(Random(seed)))
    assert eval(repr(graph), vars(fe_tuner)) == graph == pickle.loads(pickle.dumps(graph))
    assert rebuild(graph.problem).key == graph.key


ARITHMETIC = strategies.recursive(
    strategies.sampled_from(["y", "y", "2", "0.5", "3"]),
    lambda inner: (
        strategies.builds("({} {} {})".format, inner, strategies.sampled_from(["+", "-", "*", "/", "**"]), inner)
        | inner.map("(-{})".format)
    ),
    max_leaves=6,
)


@given(ARITHMETIC)
def test_the_text_of_a_term_means_what_python_means(source):
    try:
        [term], wanted = parse(source, ["y"]), eval(source, {"y": 1.25})
    except (ArgumentError, ArithmeticError):
        return
    assert parse(text(term), ["y"]) == (term,)
    assert eval(text(term), {"y": 1.25}) == pytest.approx(wanted) or isinstance(wanted, complex)


@pytest.mark.parametrize(
    ("source", "operands", "cause"),
    [
        ("y + b", {}, "unknown name 'b'"),
        ("x + y", {}, "unknown name 'x'"),
        ("rellu(y)", {}, "unknown function 'rellu'; did you mean 'relu'"),
        ("relu", {}, r"write relu\(y\)"),
        ("torch.relu(y)", {}, r"write relu\(y\)"),
        ("relu(y, 2)", {}, r"2 arguments to relu\(x\)"),
        ("leaky_relu(y, slope=2)", {}, "by name"),
        ("y ^ 2", {}, r"written '\*\*'"),
        ("y +", {}, "no expression"),
        ("", {}, "no expression"),
        ("y # + b", {}, "'#'"),
        ("()", {}, "1 to 4 outputs"),
        ("y, y, y, y, y", {}, "1 to 4 outputs"),
        ("y, b", {"b": "channel"}, "must use y in each output"),
        ("y * 1e39", {}, "not a finite float32"),
        ("y * (1 / 0)", {}, "not a finite float32"),
        ("y * 9**9**9", {}, "not a finite float32"),
        ("y * (-1)**0.5", {}, "not a finite float32"),
        ("y ** 0", {}, "hide a NaN"),
        (" + ".join("y" * 102), {}, "limit of 100 operations"),
        ("-" * 9000 + "y", {}, "nested too deeply|limit of 100"),
        ("(" * 4000 + "y" + ")" * 4000, {}, "no expression"),
        ("y" + " " * 10_000, {}, "limit of 10,000 characters"),
        (lambda y: y, {}, "must be text"),
        ("y", {"b": "channel"}, "'b', which the epilogue does not use"),
        (None, {"b": "channel"}, "needs an epilogue"),
        ("y + b", {"b": "chanel"}, "kind of b must be one of scalar, channel, sample, element.*did you mean"),
        ("y + b", {"b": (8,)}, "must give b a kind"),
        ("y + b", {"b": "bfloat16 channel"}, "dtype of b must be float16 or float32"),
        ("y + b", {"b": "float32 element"}, "has the result's dtype"),
        ("y + b", ["b"], "must map names to kinds"),
        ("y", {"y": "channel"}, "cannot have 'y'"),
        ("y", {"a b": "channel"}, "would not take for a name"),
        ("y", dict.fromkeys("abcdefghi", "scalar"), "limit of 8"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_with_its_cause(source, operands, cause):
    with pytest.raises(ArgumentError, match=cause):
        short(epilogue=source, operands=operands)


def test_what_a_graph_cannot_combine_is_refused():
    for build, cause in [
        (lambda: short(epilogue="y * y", bias=True), "cannot be given with bias"),
        (lambda: short(epilogue="y * y", dtype="fp8", layout="nhwc"), "FP8"),
        (lambda: fe_tuner.matmul((2, 4), (4, 4), epilogue="y + s", operands={"s": "sample"}), "by sample in a matmul"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            build()


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "y + {}",
        "relu({})",
        "y if {} else y",
        "[{} for _ in (y,)]",
        "(lambda: {})()",
        "f'{{{}}}'",
        "(z := {})",
        "y[{}]",
    ],
)
def test_nothing_is_evaluated_as_python(form, tmp_path):
    for call in ('open("{}", "w")', '__import__("os").mkdir("{}")'):
        with pytest.raises(ArgumentError, match="^epilogue "):
            conv(form.format(call.format(tmp_path / "planted")))
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize(
    "source", ["y > 0", "y % 2", "y // 2", "y @ y", "y * True", "y * 2j", "y.T", "not y", "relu(*y)"]
)
def test_only_arithmetic_is_taken(source):
    with pytest.raises(ArgumentError, match="may have only numbers"):
        conv(source)


LAYER = "op: conv\nx: [4, 6, 9]\nw: [8, 6, 3]\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "w.yaml").write_text(content)
        return read_workloads([tmp_path / "w.yaml"])

    return read


@pytest.mark.parametrize(
    "written",
    [
        f"epilogue: {SNAKE}\noperands: {{a: channel, skip: element}}",
        f'epilogue: "{SNAKE}"\noperands:\n  a: channel\n  skip: element',
        "epilogue: >\n  y + sin(a * y)**2\n  / a + skip  \noperands: {a: Channel, skip: element}  # Snake",
    ],
)
def test_a_workload_takes_the_same_two_keys(written, read):
    [item] = read(LAYER + written)
    assert item.graph == conv(SNAKE, a="channel", skip="element")
    assert read("graphs:\n" + graph_line("again", item.graph, Options()))[0].graph == item.graph


def test_a_workload_keeps_the_operands_order_and_shares_one_search_among_names(read):
    graphs = [
        f"{{name: {a}, epilogue: 'y * {a} - {b}', operands: {{{a}: element, {b}: sample}}}}" for a, b in ("zn", "no")
    ]
    items = read(f"defaults: {{op: conv, x: [4, 6, 9], w: [8, 6, 3]}}\ngraphs: [{', '.join(graphs)}]")
    assert [names(item.graph.operands) for item in items] == [["z", "n"], ["n", "o"]]
    [job] = jobs_for(items)
    assert names(job.graph.operands) == ["a1", "a2"]


def test_a_sweep_varies_the_epilogue_and_leaves_it_out_of_the_gradients(read):
    items = read(LAYER + "sweep:\n  epilogue: [y * y, 'y, relu(y)']\n  pass: [forward, dgrad]")
    found = [(item.graph.op, item.graph.epilogue.text) for item in items]
    assert found == list(itertools.chain(*([("conv", each), ("conv_dgrad", "y")] for each in ("y * y", "y, relu(y)"))))
    assert read(LAYER + "sweep:\n  epilogue: y * y")[0].graph == conv("y * y")


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (LAYER + "epilogue: y + b", "w.yaml:4: .*unknown name 'b'"),
        (LAYER + "epilogue: y + b\noperands: {b: row}", "w.yaml:5: .*kind of b"),
        (LAYER + "epilogue: y + b\noperands: [b]", "w.yaml:5: .*operands must be a mapping"),
        (LAYER + "epilogue: [y, relu(y)]", "w.yaml:4: .*in quotes"),
        ("{op: conv, x: [4, 6, 9], w: [8, 6, 3], epilogue: y, relu(y)}", r"unknown key 'relu\(y\)'.* in quotes"),
    ],
)
def test_a_workloads_mistake_has_its_line(written, cause, read):
    with pytest.raises(ArgumentError, match=cause):
        read(written)
