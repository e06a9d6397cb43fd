"""The candidates of a graph with a prologue, slices or sums, from cuDNN's deviceless mode and from every source."""

import json
import shutil
from random import Random

import cards
import form_cases
import pytest
from feature_cases import SUMS, fused, in_a_frame, summed

import fe_tuner
from fe_tuner.candidates import all_sources
from fe_tuner.gpu.system import loader
from fe_tuner.program import CudnnStep, Program, Recipe
from fe_tuner.search.bench import Built, Trial
from fe_tuner.search.history import History
from fe_tuner.search.options import Options, Restrictions
from fe_tuner.search.search import first_to_try, search
from fe_tuner.search.source import Context, Source, versions
from fe_tuner.workers.ahead import _Lists

pytestmark = pytest.mark.skipif(
    not loader.installed(r"nvidia-cudnn-cu\d+") or not shutil.which("gcc"), reason="needs a CUDA extra, and gcc"
)

AFFINE = {"prologue": "silu(x * s + t)", "operands": {"s": "channel", "t": "channel"}}
MAKERS = [form_cases.depthwise, form_cases.large_filter, form_cases.for_tensor_cores, *form_cases.CASES.values()]


@pytest.fixture(scope="module")
def apart():
    with cards.processes() as processes:
        yield lambda function, *arguments: processes.submit(function, *arguments).result()


def layer(size=28, wide=96, slices="xy", taps=1, **settings):
    strides = {f"{name}_strides": (size * size * wide, 1, size * wide, wide) for name in slices}
    shapes = (4, 64, size, size), (64, 64, taps, taps)
    return fe_tuner.conv(*shapes, padding=taps // 2, layout="nhwc", **strides, **settings).anonymous


def lists(graph):
    return _Lists(cards.Card("H100").planner(graph))


def offers(graph, constant_weights=False, neighbours=()):
    options = Options(constant_weights=constant_weights)
    context = Context(graph, options, History(lists(graph), options, ()), all_sources(), neighbours)
    return {name: list(dict.fromkeys(context.programs(context.offered_by(name)))) for name in context.sources}


def kinds(program):
    return tuple(choice.kind for choice in program.variant)


def drawn(seed):
    random = Random(seed)
    while (graph := MAKERS[seed % len(MAKERS)](random)).op not in ("conv", "conv_transpose"):
        seed += random.random() < 0.1  # some makers give no convolutions
    return in_a_frame(random, fused(random, graph) if graph.epilogue.is_empty else graph, 1 + seed % 2 * 7).anonymous


def test_every_sources_programs_come_in_a_frame_and_touch_no_slice_themselves(apart):
    sources = set()
    for seed in range(24):
        graph = drawn(seed)
        whole, plain = (apart(offers, each, bool(seed % 2)) for each in (graph, graph.plain))
        outside = {tensor.name for tensor in graph.inputs + graph.outputs if tensor.is_slice}
        outside |= {"x"} if "prologue" in graph.arguments else set()
        assert whole.keys() == plain.keys() == versions(all_sources(), graph, Options()).keys()
        for name in whole.keys() - {"listed"}:
            for program, inner in zip(whole[name], plain[name], strict=True):
                own = [step for step in program.steps if getattr(step, "name", "") != "strided_pointwise"]
                assert [step._replace(operands=()) for step in own] == [
                    each._replace(operands=()) for each in inner.steps
                ]
                for step, before in zip(own, inner.steps):
                    assert step.operands == tuple(each + "*" * (each in outside) for each in before.operands)
                assert not any(kernel.weights_only for kernel in program.kernels[1:])
                sources.add(program.source)
        programs = [program for each in whole.values() for program in each]
        buffers = {tensor.name for tensor in graph.inputs + graph.outputs}
        assert len(set(map(str, programs))) == len(programs), graph
        for program in programs:
            assert {name for step in program.steps for name in step.operands} <= buffers | dict(
                program.temporaries
            ).keys()
            assert Program.from_json(json.loads(json.dumps(program.to_json(), sort_keys=True))) == program
    assert sources == {"forms", "depthwise", "banded", "implicit GEMM"}


def built_variants(graph):
    card = cards.Card("H100")
    planner = card.planner(graph)
    first = {kinds(program): program for program in reversed(planner.listed())}
    for program in first.values():
        card.build(planner, program)
        assert not program.form  # so `forms=False` allows it
    return set(first)


COPIED, PROLOGUE, EPILOGUE = "copied_slices", "separate_prologue", "separate_epilogue"


@pytest.mark.parametrize(
    ("graph", "variants"),
    [
        (layer(taps=3), {(), (COPIED,)}),
        (layer(wide=65), {(COPIED,)}),
        (layer(taps=3, bias=True, activation="relu"), {(), (COPIED,), (COPIED, EPILOGUE)}),
        (layer(sample_bias=True), {(COPIED, EPILOGUE)}),
        (layer(slices="", **AFFINE), {(), (PROLOGUE,)}),
        (layer(slices="", prologue="x * s", operands={"s": "sample"}), {(PROLOGUE,)}),
        (layer(taps=3, **AFFINE), {(PROLOGUE,), (PROLOGUE, COPIED)}),
    ],
)
def test_cudnn_gets_what_is_safe_of_the_graph_and_builds_it(graph, variants, apart):
    assert apart(built_variants, graph) == variants


def test_every_program_of_a_graph_with_sums_ends_with_them(apart):
    found, random = set(), Random(0)
    drawn = (graph for graph in (maker(random) for maker in MAKERS * 8) if graph.op in ("conv", "conv_transpose"))
    for graph in [summed(random, each).anonymous for each in drawn if each.layout == "nhwc"][:16]:
        programs = [program for each in apart(offers, graph).values() for program in each]
        assert len(set(map(str, programs))) == len(programs), graph
        for program in programs:
            buffers = {*graph.tensor_names, *dict(program.temporaries)}
            assert {name for step in program.steps for name in step.operands} <= buffers
            assert program.steps[-1].operands[1:] == tuple(tensor.name for tensor in graph.totals)
            assert Program.from_json(json.loads(json.dumps(program.to_json()))).to_json() == program.to_json()
            found.add((program.source, bool(program.frame)))
    assert found >= {("listed", True), ("forms", True), ("implicit GEMM", True), ("implicit GEMM", False)}


@pytest.mark.parametrize(("number", "rests"), [(0, [()]), (1, [(), (EPILOGUE,)]), (4, [(EPILOGUE,)])])
def test_cudnn_builds_the_product_before_the_sums(number, rests, apart):
    assert apart(built_variants, layer(slices="", **SUMS[number])) == {("separate_sums", *rest) for rest in rests}


def catalog_of(graph):
    cards.Card("H100").planner(graph).catalog(None)


def test_no_search_can_ask_cudnn_for_a_prologue_before_padding(apart):
    apart(catalog_of, layer(**AFFINE))
    for graph in (layer(taps=3, **AFFINE), fe_tuner.conv_transpose((1, 8, 4), (8, 8, 2), **AFFINE)):
        with pytest.raises(fe_tuner.NoPlanError, match="not given this prologue"):
            apart(catalog_of, graph)


def test_a_recipe_is_rebuilt_in_the_same_frame_at_another_size(apart):
    small, large = (layer(size, taps=3, bias=True, **AFFINE) for size in (28, 40))
    winners = {(each.source, kinds(each)): each for programs in apart(offers, small).values() for each in programs}
    rebuilt = apart(offers, large, False, [Recipe.of(program, 1) for program in winners.values()])
    assert {(program.source, kinds(program)) for program in rebuilt["neighbours"]} == winners.keys()
    own = {
        each.with_plan(CudnnStep(0)) if each.uses_cudnn else each
        for name in rebuilt.keys() - {"neighbours"}
        for each in rebuilt[name]
    }
    assert all((each.with_plan(CudnnStep(0)) if each.uses_cudnn else each) in own for each in rebuilt["neighbours"])


def tried_first(graph):
    return first_to_try(lists(graph), graph, Options(), all_sources())


@pytest.mark.parametrize("settings", [{}, {"bias": True, "activation": "silu"}])
def test_a_light_search_tries_the_slices_in_place(settings, apart):
    assert () in map(kinds, apart(tried_first, layer(taps=3, **settings)))


class Spy(Source):
    name, version = "spy", 1

    def __init__(self):
        self.seen = set()

    def applies(self, graph, options):
        self.seen.add(graph)
        return True

    def first_guess(self, graph, gpu, restrictions):
        self.seen.add(graph)

    def candidates(self, context):
        self.seen.add(context.graph)
        return ()


class PrefersOurKernels(_Lists):
    def compile_ahead(self, kernels):
        pass

    def check(self, program, patience_s):
        return Trial(str(program), "ok")

    def time(self, programs, rounds):
        return [[10.0 + 10 * program.uses_cudnn] * rounds for program in programs]

    def finish(self, program):
        return Built((), Restrictions(), "reference", is_mended=True)

    def elapsed(self):
        return 0.0


def searched_with_a_spy(graph):
    sources = (*all_sources(), spy := Spy())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fe_tuner.gpu.runtime.planner.all_sources", lambda: sources)
        return search(PrefersOurKernels(cards.Card("H100").planner(graph)), graph, Options(), sources), spy.seen


def test_a_search_shows_its_sources_only_the_plain_graph_and_mends_inside_the_frame(apart):
    graph = layer(taps=3, bias=True, **AFFINE)
    result, seen = apart(searched_with_a_spy, graph)
    program = result.program
    assert seen == {graph.plain} and result.baseline == "cuDNN" and result.recipe.source == "implicit GEMM"
    assert [program.all_steps[place].operands for place in program.running_order] == [
        ("x", "p1", "p2", "x*"),
        *[("x*", "w", "bias", "y*")] * 2,
        ("y*", "y"),
    ]
    assert program.all_steps[program.running_order[2]] == program.mending


def test_the_gathering_gemm_does_a_frames_work_itself_and_its_recipe_finds_it_again(apart):
    graph = layer(**AFFINE)
    program = next(each for each in apart(offers, graph)["implicit GEMM"] if not each.frame)
    assert [kernel.name for kernel in program.steps] == ["gathering_gemm"] and not program.temporaries
    [found] = apart(offers, layer(size=30, **AFFINE), False, [Recipe.of(program, 2)])["neighbours"]
    assert not found.frame and kinds(found) == kinds(program)
