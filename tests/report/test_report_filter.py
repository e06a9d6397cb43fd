"""Finding graphs in the report by shape, type and name, in a real browser."""

import re

from entries import A100, GRAPH, OLD_SOFTWARE, cli, entry, numbered, workload_of
from report_actions import click, fact, found, open_row, texts
from report_entries import changed, cold, effort
from support import ROOT

import fe_tuner

pytest_plugins = ["report_browser"]


def test_a_shape_or_a_dtype_finds_its_own_graphs_and_no_others(show):
    graphs = {
        "stem": fe_tuner.conv((32, 3, 224, 224), (64, 3, 7, 7), padding=3),
        "spatial": fe_tuner.conv((32, 64, 56, 56), (64, 64, 3, 3), padding=1),
        "swapped": fe_tuner.conv((64, 32, 56, 56), (64, 32, 1, 1), dtype="bfloat16"),
        "reduce": fe_tuner.conv((32, 256, 56, 56), (64, 256, 1, 1)),
        "wide": fe_tuner.conv((132, 64, 56, 560), (8, 64, 5, 5), dtype="float32"),
        "volume": fe_tuner.conv((32, 64, 56, 56, 56), (8, 64, 2, 2, 2), dtype="bfloat16"),
    }
    page = show(*(entry(graph, name=name) for name, graph in graphs.items()))
    expected = {
        "32x3x224x224": ["stem"],
        "32\xd73\xd7224\xd7224": ["stem"],
        "32 x 3 x 224 x 224": ["stem"],
        "(32, 3, 224, 224)": ["stem"],
        "[32,3,224,224]": ["stem"],
        "torch.Size([32, 3, 224, 224])": ["stem"],
        "x=(32, 3, 224, 224)": ["stem"],
        "w=32x3x224x224": [],
        "32, 64, 56, 56": ["spatial"],
        "(32, 64, 56)": [],
        "56x56": ["reduce", "spatial", "swapped", "volume"],
        "3x3": ["spatial"],
        "padding=3x3": ["stem"],
        "560": ["wide"],
        "float16": ["reduce", "spatial", "stem"],
        "bfloat16": ["swapped", "volume"],
        "float16, 56x56 1x1": ["reduce"],
        "\\ .* (": [],
    }
    assert {words: found(page, words) for words in expected} == expected


def test_a_layer_is_found_by_any_name_that_the_cache_has_for_its_graph(show):
    page = show(entry(name="encoder.3x3", created=1.0), entry(name="decoder", created=2.0), entry(numbered(0)))
    assert found(page, "encoder.3x3") == found(page, "decoder") == ["decoder"]
    assert texts(page, ".also") == ["also encoder.3x3"]


def test_a_workload_gives_the_names_of_layers_that_share_a_shape(show, tmp_path):
    workload = workload_of(tmp_path / "model.json", **{f"block{number}": GRAPH for number in range(6)})
    cli("tune", "--replay", workload)
    page = show(entry(numbered(0), name="of another model"), flags=["--workload", workload])
    assert found(page, "") == found(page, "block5") == ["block0"]
    assert texts(page, ".also") == ["also block1, block2, block3 and 2 more"]
    open_row(page, "block0")
    assert fact(page, "Names").endswith("block4, block5")
    assert found(page, "block6") == [] and "--workload" in texts(page, "tbody")[0]


def test_graphs_without_a_name_or_a_builder_show_their_shapes(show):
    tensors = [{"dim": [4, 8, 16], "dtype": "HALF", "is_virtual": False}, {"dim": [4, 8, 8], "is_virtual": True}]
    own = entry(name="own")._replace(problem={"op": "pygraph", "nodes": [{"type": "MATMUL"}], "tensors": tensors})
    page = show(own, entry(fe_tuner.conv((2, 8, 9), (8, 8, 3), bias=True, layout="nhwc"), name=""))
    assert found(page, "2x8x9") == ["conv 2\xd78\xd79"]
    assert texts(page, ".shape") == ["conv x=2\xd78\xd79 w=8\xd78\xd73 bias float16 nhwc "]
    assert found(page, "4x8x16 float16") == ["own"]
    assert texts(page, ".shape") == ["pygraph 4\xd78\xd716 float16 "]
    assert texts(page, "[data-title='Deep search'], [data-title='Over the limit']") == ["unknown", "not possible"]


def test_an_epilogue_is_shown_apart_and_is_found_by_its_words(show, tmp_path):
    operands = {"alpha": "float32 channel", "skip": "element"}
    snake = fe_tuner.conv((4, 8, 80), (8, 8, 7), epilogue="y + sin(alpha * y)**2 + skip", operands=operands)
    bare = fe_tuner.matmul((8, 64), (64, 64), epilogue="cos(y)")
    page = show(entry(snake, name="snake"), entry(bare, name="bare"), entry(name="plain"))
    assert found(page, "epilogue") == ["bare", "snake"]
    for words in ("sin", "sin(a1 * y) ** 2", "y + sin(a1*y)**2", "a2: element", "channel", "fp32"):
        assert found(page, words) == ["snake"]
    assert texts(page, ".shape") == ["conv x=4\xd78\xd780 w=8\xd78\xd77 float16 nchw "]
    assert texts(page, ".epilogue") == ["epilogue y + sin(a1 * y) ** 2 + a2"]
    assert texts(page, ".operands") == ["a1: float32 channel, a2: element"]

    page = show(flags=["--workload", workload_of(tmp_path / "model.json", snake=snake)])
    assert found(page, "sin(alpha*y)") == ["snake"]
    open_row(page, "snake")
    assert fact(page, "Epilogue") == "y + sin(alpha * y) ** 2 + skip"
    assert fact(page, "Operands") == "alpha: float32 channel, skip: element"
    assert "{" not in page.locator("#graphs").text_content()


def test_the_page_names_a_workloads_untuned_graphs(show, tmp_path):
    assert texts(show(entry()), "#untuned") == []
    workload = workload_of(tmp_path / "model.json", tuned=GRAPH, **{"<b>a": numbered(0), "b": numbered(1)})
    page = show(flags=["--workload", workload])
    page.get_by_text("No plan is stored for 2 of the workload's graphs").click()
    assert texts(page, "#untuned p") == ["<b>a, b"]


def test_the_tables_follow_the_controls_after_leaving_the_page_and_going_back(show):
    layers = {"stem": GRAPH, "head": numbered(0)}
    platforms = ({}, {"gpu": A100}, {"software": OLD_SOFTWARE})
    page = show(*(entry(graph, name=name, **fields) for name, graph in layers.items() for fields in platforms))
    page.get_by_label("Platform").select_option(index=1)
    assert found(page, "stem") == ["stem"]
    click(page, "Compare")
    page.get_by_label("Filter the comparison").fill("head")
    page.goto("about:blank")
    page.go_back()
    page.get_by_text("1 of 2 rows").first.wait_for()
    assert page.get_by_label("Filter graphs").input_value() == "stem"
    assert texts(page, ".name") == ["stem"]
    click(page, "Compare")
    assert texts(page, ".name") == ["head"]


def test_a_dtype_or_a_layout_is_found_by_its_usual_spellings(show):
    graphs = {
        "a": fe_tuner.conv((2, 8, 9), (8, 8, 3), layout="nhwc"),
        "b": fe_tuner.conv((2, 8, 9), (8, 8, 3), dtype="bfloat16"),
        "c": fe_tuner.matmul((64, 64), (64, 64), dtype="float32", layout="nt"),
        "d": fe_tuner.matmul((64, 64), (64, 64), dtype="e5m2", layout="nt", out_dtype="bfloat16"),
        "a_linear_layer_at_the_front": fe_tuner.matmul((64, 64), (64, 64), dtype="float32"),
    }
    page = show(*(entry(graph, name=name) for name, graph in graphs.items()))
    spellings = {
        ("a",): ["fp16", "FP16", "f16", "half", "torch.float16", "dtype=fp16", "channels_last", "channels last", "NLC"],
        ("b",): ["channels-first", "ncdhw", "bf16 layout='nchw'"],
        ("b", "d"): ["bf16"],
        ("d",): ["fp8", "e5m2"],
        ("c", "d"): ["nt"],
        ("a_linear_layer_at_the_front", "c"): ["fp32", "linear fp32"],
        (): ["e4m3", "constructor"],
    }
    expected = {words: list(names) for names, each in spellings.items() for words in each}
    assert {words: found(page, words) for words in expected} == expected


def test_a_row_is_found_by_all_the_words_that_it_shows(show):
    cli("cache", "import", ROOT / "tests/release_fd2df08/bundle.zip")
    deep = [effort(entry(numbered(n), name=f"g{n}"), search="deep", budget=1.0, settled=bool(n)) for n in range(2)]
    page = show(*deep, cold(changed(entry(numbered(0), name="g0", gpu=A100), caveats=("a weakness",))))
    markup = [row.inner_html() for row in page.locator(".row").all()]
    shown = {name: re.sub("<.*?>", " ", row) for name, row in zip(texts(page, ".name"), markup)}
    assert len(shown) == 12
    for name, text in shown.items():
        assert name in found(page, " ".join(word for word in text.split() if re.search("[a-zA-Z]", word)))
    assert (found(page, "unfinished"), found(page, "finished")) == (["g0"], ["g1"])
    assert found(page, "unknown") == ["decode", "padded", "paged"]
    click(page, "Compare")
    page.get_by_label("Filter the comparison").fill(" ".join(texts(page, ".row .badge")))
    assert texts(page, ".row .badge") == ["caveat", "cold L2 on A only: not counted"]
