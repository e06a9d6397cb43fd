"""Every form equals its original. The index arithmetic that goes into the kernels is evaluated in NumPy."""

import importlib
import json
import math
import pkgutil
from random import Random

import numpy as np
import pytest
from definitions import evaluate, finish_by_definition, solved
from feature_cases import fused, random_matmul
from form_cases import CASES
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_tuner
from fe_tuner.candidates.forms import rules
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.forms.remap_layout import layout_of
from fe_tuner.candidates.forms.remap_lines import COLUMN, ROW, TERM, constant_and_terms, lines_of
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.ops.conv.mending import least_box
from fe_tuner.program import Program
from fe_tuner.program.choice import in_words

RULES = sorted(module.name for module in pkgutil.iter_modules(rules.__path__))


def view(buffer, tensor):
    assert len(buffer) == tensor.span
    return np.lib.stride_tricks.as_strided(buffer, tensor.shape, [8 * stride for stride in tensor.strides])


def run_remap(step, source):
    source = source.reshape(step.source_elements, step.width)
    layout, shape = layout_of(step), [size for _, size in step.coordinates + step.sums]
    lines, flat = lines_of(step, layout.split), (layout.rows, layout.columns, math.prod(shape) // step.elements)
    variables = dict(zip((ROW, COLUMN, TERM), np.indices(flat, sparse=True)))

    def value_of(line):
        constant, terms = constant_and_terms(line)
        return sum((variables[variable] * factor for variable, factor in terms.items()), np.array(constant))

    for variable, (line, divisor) in lines.quotients.items():
        variables[variable] = value_of(line) // divisor
    valid = np.ones(flat, dtype=bool)
    for line, bound in lines.bounds:
        valid &= (value_of(line) >= 0) & (value_of(line) < bound)
    offsets, valid = np.where(valid, value_of(lines.offset), 0).reshape(shape), valid.reshape(shape)
    if step.run > 1:  # the kernel reads these with one aligned load
        runs, inside = (np.moveaxis(a, step.source_fastest, -1).reshape(-1, step.run) for a in (offsets, valid))
        assert (inside == inside[:, :1]).all() and not (runs[:, 0] % step.run).any()
        assert (np.diff(runs[inside[:, 0]]) == 1).all()
    assert offsets.min() >= 0 and offsets.max() < len(source)
    return np.where(valid[..., None], source[offsets], 0.0).reshape(step.elements, -1, step.width).sum(axis=1).ravel()


def run_merge(merge, buffers):
    o, stats = (view(buffers[f"{name}'"], merge.partial(name)) for name in ("o", "stats"))
    total = np.logaddexp.reduce(stats, axis=2, keepdims=True)
    for tensor, values in zip(merge.graph.outputs, ((o * np.exp(stats - total)).sum(axis=2), total)):
        view(buffers[tensor.name], tensor)[...] = values.reshape(tensor.shape)


def run_form(graph, form, arrays):
    buffers = {tensor.name: np.full(tensor.span, np.nan) for tensor in graph.inputs + graph.outputs}
    for tensor in graph.inputs:
        view(buffers[tensor.name], tensor)[...] = arrays[tensor.name]
    inner = form.inner.inputs + form.inner.outputs
    buffers |= {name: np.full(t.span, np.nan) for name, t in zip(form.operands, inner) if name in form.temporaries}
    views = {tensor.name: view(buffers[name], tensor) for name, tensor in zip(form.operands, inner)}
    for step in form.before:
        buffers[step.target][:] = run_remap(step, buffers[step.source])
    for name, values in evaluate(form.inner, views).items():
        views[name][...] = values
    for step in form.after:
        buffers[step.target][:] = run_remap(step, buffers[step.source])
    if form.epilogue_of:
        finished = finish_by_definition(graph, view(buffers[graph.result.name], graph.result).copy(), arrays)
        for tensor in graph.outputs:
            view(buffers[tensor.name], tensor)[...] = finished[tensor.name]
    if form.finish:
        run_merge(form.finish, buffers)
    return {tensor.name: view(buffers[tensor.name], tensor) for tensor in graph.outputs}


def in_boxes(bad, box):
    """Which outputs lie in a box of bad ones that is as large as the mending counts on."""
    sizes = (1, box[0], *box[6 - bad.ndim :])
    padding = [(0, 0), (0, 0), *((size - 1, size - 1) for size in sizes[2:])]
    padded = np.pad(bad, padding, "edge")
    whole, inside = np.lib.stride_tricks.sliding_window_view(padded, sizes), np.zeros_like(padded)
    for corner in np.argwhere(whole.all(axis=tuple(range(-bad.ndim, 0)))):
        if corner[1] % box[0] == 0:
            inside[tuple(slice(first, first + size) for first, size in zip(corner, sizes))] = True
    return inside[tuple(slice(before, before + size) for (before, _), size in zip(padding, bad.shape))]


def test_every_rule_has_cases():
    assert sorted(CASES) == RULES


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("rule", RULES)
def test_a_form_equals_its_original(rule):
    proved = []

    @settings(max_examples=40)
    @given(st.integers(0, 2**32))
    def prove(seed):
        random = Random(seed)
        graph = CASES[rule](random)
        arrays = solved(graph).arrays
        # A form that is not marked must keep a NaN to the outputs that depend on it.
        spoilt = arrays | {graph.inputs[0].name: arrays[graph.inputs[0].name].copy()}
        spoilt[graph.inputs[0].name].flat[random.randrange(math.prod(graph.inputs[0].shape))] = np.nan
        for form in importlib.import_module(f"{rules.__name__}.{rule}").forms(graph):
            assert form.inner.dtype == graph.dtype
            for name, values in run_form(graph, form, arrays).items():
                np.testing.assert_allclose(
                    values, arrays[name], atol=1e-9, err_msg=f"{in_words(form.choices)}: {graph}"
                )
            wanted = evaluate(graph, spoilt)
            for name, values in run_form(graph, form, spoilt).items():
                spread = np.isnan(values) & ~np.isnan(wanted[name])
                assert not spread.any() or form.spreads_nonfinite, f"{in_words(form.choices)}: {graph}"
                if spread.any():
                    assert in_boxes(np.isnan(values), least_box(graph, form.merged_groups))[spread].all(), in_words(
                        form.choices
                    )
            proved.append(in_words(form.choices))

    prove()
    assert len(proved) >= 15


@pytest.mark.parametrize("rule", RULES)
def test_a_forms_program_compiles_and_survives_storage(rule):
    seeded = Random(0)
    graphs = [CASES[rule](seeded) for _ in range(20)]
    forms = [form for graph in graphs for form in importlib.import_module(f"{rules.__name__}.{rule}").forms(graph)]
    for form in forms:
        program = form.program(constant_weights=True)
        assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
    kernels = [kernel for form in forms for kernel in form.program(constant_weights=False).kernels]
    assert all(compile_kernel(kernel, "9.0") for kernel in kernels[:1]) and kernels
    assert all(len({in_words(form.choices) for form in all_forms(graph)}) == len(all_forms(graph)) for graph in graphs)


def test_the_forms_of_a_fused_graph_equal_it():
    seeded, kinds = Random(0), {}
    drawn = (
        fused(seeded, CASES[seeded.choice(["fold_width", "merge_groups", "sum_taps"])](seeded)) for _ in range(150)
    )
    classic = [
        fe_tuner.conv((1, 8, 3, 8), (8, 8 // groups, 3, 3), padding=1, groups=groups, bias=True, layout="nhwc")
        for groups in (1, 4)
    ]
    for graph in (*classic, *drawn):
        if graph.bare:
            arrays = solved(graph).arrays
            for form in all_forms(graph)[:6]:
                np.testing.assert_allclose(
                    run_form(graph, form, arrays)["y"], arrays["y"], atol=1e-9, err_msg=str(graph)
                )
                kinds[bool(form.epilogue_of), "bias'" in form.operands, form.operands[-1]] = form.program(False)
    # By cuDNN with and without a repeated bias, and by a kernel in place and on the way.
    assert {(False, False, "y"), (False, True, "y"), (True, False, "y"), (True, False, "y'")} <= kinds.keys()
    for program in kinds.values():
        assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program


def test_a_split_program_is_no_form_and_compiles():
    seeded = Random(0)
    graphs = [random_matmul(seeded, dtype) for dtype in ("float16", "bfloat16", "float32") * 4]
    for program in filter(None, map(split_program, graphs)):
        assert (program.form, program.temporaries, str(program)) == ("", (), "engine 0, then epilogue")
    assert compile_kernel(program.kernels[0], "8.0")
    assert split_program(fe_tuner.matmul((4, 16), (16, 16), bias=True, dtype="fp8")) is None


def by_words(graph):
    return {in_words(form.choices): form for form in all_forms(graph)}


def test_a_patch_embedding_folds_with_no_copy():
    form = by_words(fe_tuner.conv((8, 3, 64, 64), (96, 3, 16, 16), stride=16, layout="nhwc"))["width folded by 16"]
    assert (form.operands, form.spreads_nonfinite) == (("x", "w", "y"), False)
    assert form.inner.filter_shape == (96, 48, 16, 1)


def test_only_the_filters_rebuild_is_marked_for_constant_weights():
    form = by_words(fe_tuner.conv((8, 64, 14, 14), (64, 64, 3, 3), padding=1))["channels last"]
    assert [(kernel.operands, kernel.weights_only) for kernel in form.program(True).kernels] == [
        (("w", "w'"), True),
        (("x", "x'"), False),
        (("y'", "y"), False),
    ]
    assert [kernel.weights_only for kernel in form.program(False).kernels] == [False, False]
