"""A quick share of the random models, through the real Inductor on the CPU. `gpu/random_models.py` runs many."""

import functools
import itertools
from random import Random

import pytest

torch = pytest.importorskip("torch")

from by_definition import ByDefinition, WithEntries  # noqa: E402
from model_checks import faults_of, own_faults  # noqa: E402
from random_models import FIRST_TO_BRANCH, FIRST_TO_CONCATENATE, draw  # noqa: E402
from torch import nn  # noqa: E402

from fe_tuner.pytorch import load, save  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def by_definition(drawn, share_won=1):
    session = ByDefinition(drawn.weights == "constant", wins=lambda graph: Random(graph.key).random() < share_won)
    return session, lambda model: session.compile(model, dynamic=drawn.dynamic)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_is_right(seed):
    session, compile = by_definition(drawn := draw(seed))
    assert not own_faults(drawn, "cpu", compile)[0], drawn
    assert session.calls or session.passes


@pytest.mark.parametrize("share_won", [1, 0.6])
@pytest.mark.parametrize("seed", [seed for seed in range(12, 60) if draw(seed).mode == "inference"])
def test_the_rewrite_of_a_random_model_is_right(seed, share_won, without_inductor):
    drawn = draw(seed)
    assert not own_faults(drawn, "cpu", by_definition(drawn, share_won)[1])[0], drawn


def inferring(count, first=60, step=1):
    return itertools.islice((seed for seed in itertools.count(first, step) if draw(seed).mode == "inference"), count)


@pytest.mark.parametrize("seed", list(inferring(6, FIRST_TO_CONCATENATE + 10, 2)))
def test_a_random_model_that_concatenates_is_right(seed, request):
    if seed > FIRST_TO_CONCATENATE + 10:
        request.getfixturevalue("without_inductor")
    session, compile = by_definition(drawn := draw(seed), 0.6 if seed % 4 == 0 else 1)
    assert not own_faults(drawn, "cpu", compile)[0], drawn
    assert session.calls


@pytest.mark.parametrize("seed", range(FIRST_TO_BRANCH + 1, FIRST_TO_BRANCH + 13, 2))
def test_a_random_model_that_branches_is_right(seed, small_layers_make_sums, without_inductor):
    session, compile = by_definition(drawn := draw(seed))
    assert not own_faults(drawn, "cpu", compile)[0], drawn
    assert session.calls


STORES_CODE = pytest.mark.skipif(torch.__version__ < "2.11", reason="this PyTorch cannot store our code")


@pytest.mark.parametrize("seed", list(inferring(10)))
def test_a_random_model_is_right_without_no_grad(seed, without_inductor):
    def compile(model):
        compiled = torch.enable_grad()(by_definition(drawn)[1](model))
        return lambda x: [y.detach() for y in compiled(x)]

    drawn = draw(seed)
    assert not own_faults(drawn, "cpu", compile)[0], drawn


@STORES_CODE
@pytest.mark.parametrize("seed", list(inferring(2)))
def test_a_random_model_is_right_from_the_cache(seed):
    _, compile = by_definition(drawn := draw(seed))
    assert own_faults(drawn, "cpu", compile) == own_faults(drawn, "cpu", compile), drawn


@STORES_CODE
@pytest.mark.parametrize("seed", list(inferring(1)))
def test_a_random_model_is_right_from_its_file(seed, tmp_path, monkeypatch):
    def shipped(model):
        @functools.cache
        def loaded():  # at the first call, and so under its autocast
            examples = [x.to(drawn.dtype) for x in drawn.inputs[:2]]
            if drawn.channels_last:
                examples = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in examples]
            save(model, tmp_path / "model.zip", [(x,) for x in examples], constant_weights=drawn.weights == "constant")
            return load(model, tmp_path / "model.zip")

        return lambda x: loaded()(x)

    monkeypatch.setattr("fe_tuner.pytorch.compile.options.Session", WithEntries)
    drawn = draw(seed)
    assert not own_faults(drawn, "cpu", shipped)[0], drawn


def test_the_models_cover_every_way_to_run():
    drawn = list(map(draw, range(60)))
    for field, count in {"dtype": 3, "autocast": 3, "channels_last": 2, "mode": 3, "weights": 3, "dynamic": 3}.items():
        assert len({getattr(each, field) for each in drawn}) == count, field
    assert {each.inputs[0].ndim for each in drawn} == {3, 4, 5}


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda y: y * 1.02, "output 0 is off"),
        (lambda y: y.mT.contiguous().mT, "other strides"),
        (lambda y: y.detach() * 0.5 + y * 0.5, "gradient of input is off"),
        (lambda y: y.index_fill(0, torch.tensor(0), torch.nan), "output 0 is off"),
    ],
)
def test_a_planted_fault_is_found(spoil, fault):
    layer = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    layer.register_forward_hook(lambda module, inputs, y: (y,))
    inputs, settings = [torch.randn(2, 3, 8, 8)], {"dtype": torch.float16, "autocast": None, "channels_last": False}
    drawn = draw(0)._replace(model=layer, inputs=inputs, mode="training", **settings)
    assert not faults_of(drawn, "cpu", lambda model: model)
    assert fault in str(faults_of(drawn, "cpu", lambda model: lambda x: (spoil(model(x)[0]),)))
