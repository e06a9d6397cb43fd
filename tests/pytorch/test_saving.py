"""`save` and `load`: another process runs the saved code, which never serves a model or a call that it does not fit."""

import copy
import json
import logging
import operator
import os
import shutil
import zipfile

import numpy
import pytest

torch = pytest.importorskip("torch", minversion="2.11")

import backend_cases  # noqa: E402
from backend_cases import IMAGE, Attending, Net, assert_like_eager, conv, randomized  # noqa: E402
from by_definition import WithEntries  # noqa: E402
from entries import cli  # noqa: E402
from support import run_python  # noqa: E402
from torch import nn  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.cache import open_store  # noqa: E402
from fe_tuner.pytorch import load, save  # noqa: E402
from fe_tuner.pytorch.compile import options  # noqa: E402
from fe_tuner.pytorch.compile.saved.identities import identity  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")
LARGER = (3, 8, 16, 14)


@pytest.fixture(scope="module", autouse=True)
def with_entries():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(options, "Session", WithEntries)
        yield


@pytest.fixture(autouse=True)
def pytorchs_defaults(fresh_compiler):
    torch.backends.cuda.matmul.allow_tf32 = False
    WithEntries.tuned.clear()


@pytest.fixture(scope="module")
def saved(tmp_path_factory, with_entries):
    folder, examples = tmp_path_factory.mktemp("saved"), [(torch.randn(size),) for size in (IMAGE, LARGER)]
    save(randomized(Attending()), folder / "model.zip", examples, constant_weights=True, cache=folder / "cache")
    return folder / "model.zip"


def another_model():
    return randomized(Attending(), seed=1)


class Said(logging.Handler):
    """The warnings of fe_tuner's. pytest's own handler also gets PyTorch's traces."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []
        self.clear = self.messages.clear

    def emit(self, record):
        self.messages.append(record.getMessage())

    @property
    def text(self):
        return "\n".join(self.messages)


@pytest.fixture
def said():
    logging.getLogger("fe_tuner").addHandler(handler := Said())
    yield handler
    logging.getLogger("fe_tuner").removeHandler(handler)


def traces():
    return counters["stats"]["unique_graphs"]


def assert_served(fast, model, *inputs):
    before = traces()
    assert_like_eager(fast, model, *inputs)
    assert traces() == before


def assert_compiled(fast, model, said, words, *inputs):
    before = traces()
    assert_like_eager(fast, model, *inputs or [torch.randn(IMAGE)])
    assert traces() > before and len(said.messages) == 1 and words in said.text


def rewritten(path, target, change):
    """A copy of the file, after `change` has edited its members and its manifest."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        change(members, manifest := json.loads(members.pop("bundle.json")))
        for name, data in (members | {"bundle.json": json.dumps(manifest)}).items():
            new.writestr(name, data)
    return target


def test_another_process_traces_compiles_and_tunes_nothing(saved, tmp_path):
    code = """
        import os, sys, torch, fe_tuner.pytorch
        from backend_cases import IMAGE, Attending, assert_like_eager, randomized
        from by_definition import WithEntries
        from fe_tuner.pytorch.compile import options
        from torch._dynamo import convert_frame
        from torch._inductor import cpp_builder, cpu_vec_isa

        cpu_vec_isa.pick_vec_isa()  # PyTorch asks the compiler what this CPU can run, whatever the model
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FE_TUNER_CACHE"):
            os.environ[name] = os.path.join(sys.argv[2], name)
        options.Session, convert_frame.compile_frame, cpp_builder.run_compile_cmd = WithEntries, None, None
        torch.set_num_threads(7)
        fast = fe_tuner.pytorch.load(model := randomized(Attending(), seed=2).requires_grad_(False), sys.argv[1])
        with torch.inference_mode():
            assert_like_eager(fast, model, torch.randn(IMAGE))
        [session] = WithEntries.made
        print(session.calls, session.passes, len(session.tuned))
        print(*sorted(row.runs_on for row in fe_tuner.pytorch.summary(fast)))
    """
    assert run_python(code, saved, tmp_path).splitlines() == ["2 1 0", "PyTorch plan plan plan"]
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_sizes_between_and_beyond_the_examples_need_no_compilation(saved, said):
    fast = load(model := another_model(), saved)
    for size in ((2, 8, 9, 20), LARGER, (5, 8, 14, 14), IMAGE):
        assert_served(fast, model, torch.randn(size))
    assert not said.messages and isinstance(fast, torch._dynamo.OptimizedModule)


def test_a_saved_size_keeps_its_own_code_after_another_size(saved):
    fast = load(another_model(), saved)
    fast(torch.randn(2, 8, 9, 20))
    fast(torch.randn(IMAGE))
    # Attention is on a plan both times, and only the code for any size has its calls counted.
    assert WithEntries.made[-1].passes == 2 and sum(row.calls for row in fe_tuner.pytorch.summary(fast)) == 1


def test_the_weights_are_the_services_own_and_can_be_swapped(saved):
    fast, x = load(model := another_model(), saved), torch.randn(IMAGE)
    assert_served(fast, model, x)
    model.load_state_dict(randomized(Attending(), seed=2).state_dict())
    assert_served(fast, model, x)
    model.first.weight.data += 0.5
    fe_tuner.pytorch.refresh(fast)
    assert_served(fast, model, x)


CHANGES = {
    "eps == 1e-05, and now": lambda model, patch: setattr(model.norm, "eps", 0.5),
    "activation": lambda model, patch: setattr(model, "activation", F.elu),
    "training": lambda model, patch: model.norm.train(),
    "Identity": lambda model, patch: setattr(model, "group_norm", nn.Identity()),
    "size mismatch": lambda model, patch: model.__init__(width=32) or model.eval(),
    "second has 0 hooks before it, and 1 after": lambda model, patch: model.second.register_forward_hook(_doubled),
    "Attending (code": lambda model, patch: patch.setattr(Attending, "forward", lambda self, x: self.first(x)),
    "GroupNorm (code": lambda model, patch: patch.setattr(nn.GroupNorm, "forward", lambda self, x: -x),
    "F.silu": lambda model, patch: patch.setattr(F, "silu", F.mish),
}


def _doubled(module, inputs, output):
    return output * 2


@pytest.mark.parametrize("words", CHANGES)
@pytest.mark.usefixtures("without_inductor")
def test_a_changed_model_or_changed_code_is_named_and_compiled(words, saved, said, monkeypatch):
    CHANGES[words](model := another_model(), monkeypatch)
    assert_compiled(load(model, saved), copy.deepcopy(model), said, "" if words == "Identity" else words)


@pytest.mark.usefixtures("without_inductor")
def test_a_change_after_the_first_call_is_seen_too(saved, said):
    assert_served(fast := load(model := another_model(), saved), model, x := torch.randn(IMAGE))
    model.activation = torch.tanh
    assert_compiled(fast, model, said, "activation")
    model.activation = F.relu
    assert_served(fast, model, x)


@pytest.mark.usefixtures("without_inductor")
def test_another_kind_of_call_is_named_and_compiled(saved, said):
    fast = load(model := another_model(), saved)
    assert_compiled(fast, model, said, "not (float32[1, 8, 12, 12] on cpu)", torch.randn(1, 8, 12, 12))
    said.clear()
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(torch.randn(IMAGE)).dtype == torch.bfloat16
    assert "autocast" in said.text.lower()
    assert_served(fast, model, torch.randn(IMAGE))


@pytest.mark.parametrize("name", ["device", "PyTorch", "Python", "fe_tuner", "libraries"])
@pytest.mark.usefixtures("without_inductor")
def test_other_software_or_another_gpu_keeps_the_plans_and_compiles(name, saved, tmp_path, said):
    def change(members, manifest):
        manifest["model"]["made_for"][name] = "something else"
        manifest["model"]["a later field"] = members["model/outlines.pickle"] = "in a later format"

    fast = load(model := another_model(), rewritten(saved, tmp_path / "other.zip", change))
    assert f"{name} was something else, and is" in said.text
    assert_compiled(fast, model, said, "")
    assert WithEntries.made[-1].calls == 2 and not WithEntries.tuned


@pytest.mark.usefixtures("without_inductor")
def test_another_class_or_other_options_are_named(saved, said):
    model = nn.Sequential(conv())
    assert_compiled(load(model, saved), model, said, "the model was Attending, and is Sequential")
    said.clear()
    fast = load(model := another_model(), saved, constant_weights=False)
    assert_compiled(fast, model, said, "constant_weights was True, and is not set")
    model.first.weight.data += 0.5
    assert_like_eager(fast, model, torch.randn(IMAGE))


def test_a_damaged_file_gets_a_clear_error(saved, tmp_path):
    data, file = saved.read_bytes(), tmp_path / "damaged.zip"
    with zipfile.ZipFile(saved) as archive:
        places = [member.header_offset + 30 + len(member.filename) + 20 for member in archive.infolist()]
    flipped = (data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :] for place in places)
    for number, damaged in enumerate([b"", b"text", data[: len(data) // 2], data[:-9], *flipped]):
        (file := tmp_path / f"{number}.zip").write_bytes(damaged)
        with pytest.raises(fe_tuner.CacheError, match="is damaged"):
            load(another_model(), file)
    for lost in ("model/outlines.pickle", "model/variants/1.pickle"):
        with pytest.raises(fe_tuner.CacheError, match="is damaged"):
            load(another_model(), rewritten(saved, tmp_path / "lost.zip", lambda m, _, lost=lost: m.pop(lost)))
    with pytest.raises(fe_tuner.ArgumentError, match="no saved model at"):
        load(another_model(), tmp_path)


def test_the_file_serves_as_a_bundle(saved, tmp_path):
    listed = cli("cache", "list", "--cache", saved).stdout
    assert "Attending" in listed and "float32[any, 8, any, any] on cpu" in listed and "constant_weights=True" in listed
    keys = open_store(saved).problem_keys()
    assert keys == open_store(saved.parent / "cache").problem_keys() and len(keys) >= 6
    assert sorted(open_store(saved).model.step.values()) == [1, 1, 1]
    cli("cache", "import", saved, "--cache", tmp_path / "imported")
    assert open_store(tmp_path / "imported").problem_keys() == keys
    cli("report", saved, "--output", tmp_path / "report.html")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.calls, self.total = conv(8, 64, 7), [], nn.Buffer(torch.zeros(()))

    def decode(self, z, *, scale=1, noise=None):
        self.calls.append(1)
        self.total.add_(z.mul_(2).sum() * 0 + 1 + torch.rand(()) * 0)
        return {"sample": self.conv(z).relu() * scale, "rest": [noise]}


def test_a_method_with_keywords_is_saved_without_its_weights_and_left_as_it_was(tmp_path, said):
    model, z, path = Counting(), torch.randn(IMAGE), tmp_path / "decode.zip"
    before, random = z.clone(), torch.get_rng_state()
    save(model.decode, path, [{0: z, "scale": 3}], constant_weights=True)
    assert (
        not model.calls and model.total == 0 and torch.equal(z, before) and torch.equal(random, torch.get_rng_state())
    )
    with zipfile.ZipFile(path) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert not any(bytes(row.flatten().view(torch.uint8)[:16]) in contents for row in model.conv.weight)
    fast, count = load((other := Counting()).decode, path), traces()
    found, wanted = fast(z.clone(), scale=3), other.decode(z.clone(), scale=3)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert not said.text and traces() == count and other.calls == [1, 1] and other.total == 2
    other.conv.weight.data *= 2
    fe_tuner.pytorch.refresh(fast)
    torch.testing.assert_close(fast(z.clone(), scale=3), other.decode(z.clone(), scale=3), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fast(z.clone(), scale=4), other.decode(z.clone(), scale=4), atol=1e-4, rtol=1e-4)


def _scaled_by_a_global(net, x):
    return net.conv(x) * backend_cases.SCALE


def test_a_global_that_has_changed_is_seen(tmp_path, monkeypatch, said):
    monkeypatch.setattr(backend_cases, "SCALE", 2, raising=False)
    save(model := Net(_scaled_by_a_global, conv=conv()), path := tmp_path / "model.zip", [(torch.randn(IMAGE),)])
    assert_served(load(model, path), model, torch.randn(IMAGE))
    monkeypatch.setattr(backend_cases, "SCALE", 3)
    assert_compiled(load(model, path), model, said, "SCALE == 2, and now")


@torch.compiler.allow_in_graph
def _opaque(y):
    return y * backend_cases.SCALE


def test_code_that_no_guard_covers_is_not_saved(tmp_path, monkeypatch, said):
    monkeypatch.setattr(backend_cases, "SCALE", 2, raising=False)
    model, path = Net(lambda net, x: _opaque(net.conv(x)), conv=conv()), tmp_path / "model.zip"
    save(model, path, [(torch.randn(IMAGE),)])
    assert "holds only plans" in said.text and "allow_in_graph" in said.text
    monkeypatch.setattr(backend_cases, "SCALE", 3)
    assert_like_eager(load(model, path), model, torch.randn(IMAGE))


def test_a_triton_kernel_is_known_by_its_source():
    triton = pytest.importorskip("triton")

    def kernel(out):
        triton.language.store(out, 1)

    first = triton.jit(kernel)

    def kernel(out):
        triton.language.store(out, 2)

    tuned = [triton.heuristics({})(each) for each in (first, triton.jit(kernel), first)]
    one, other, again = (identity(each, ()) for each in tuned)
    assert one == again != other


def _with_a_break(net, x):
    y = net.first(x)
    torch._dynamo.graph_break()
    return net.second(y)


@pytest.mark.usefixtures("without_inductor")
def test_a_model_with_a_graph_break_is_saved_as_plans(tmp_path, said, monkeypatch):
    model, path = Net(_with_a_break, first=conv(), second=conv(16, 8)), tmp_path / "model.zip"
    save(model, path, [(torch.randn(IMAGE),)])
    assert "holds only plans" in said.text and "one graph" in said.text and len(WithEntries.tuned) == 2
    said.clear()
    monkeypatch.setenv("FE_TUNER_CACHE", str(tmp_path / "empty"))
    assert_compiled(load(model, path), model, said, "it has no code")
    assert len(WithEntries.tuned) == WithEntries.made[-1].calls == 2


@pytest.mark.parametrize("use", [operator.truediv, F.leaky_relu])
def test_a_number_from_numpy_is_saved_and_followed(use, tmp_path):
    model = Net(lambda net, x: use(net.conv(x), net.factor), conv=conv(), factor=numpy.sqrt(2.0))
    save(model, path := tmp_path / "model.zip", [(torch.randn(IMAGE),)])
    assert_served(load(model, path), model, torch.randn(IMAGE))
    model.factor = numpy.sqrt(3.0)
    assert_like_eager(load(model, path), model, torch.randn(IMAGE))


def test_a_graph_that_breaks_only_in_the_compiler_can_be_saved(tmp_path):
    model = Net(lambda net, x, side: F.pad(net.conv(x), (side, side, 0, 0), "reflect"), conv=conv())
    save(model, path := tmp_path / "model.zip", [inputs := (torch.randn(IMAGE), torch.tensor(2))])
    fast = load(model, path)
    for side in (2, 3):
        assert_like_eager(fast, model, inputs[0], torch.tensor(side))


@pytest.mark.usefixtures("without_inductor")
def test_an_interrupted_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    (folder := tmp_path / "out").mkdir()
    path, before = shutil.copy(saved, folder), dict(os.environ)
    monkeypatch.setattr(os, "fsync", interrupt)
    model = Net(_with_a_break, first=nn.ReLU(), second=nn.ReLU())
    with pytest.raises(KeyboardInterrupt):
        save(model, path, [(torch.randn(IMAGE),)])
    assert [file.read_bytes() for file in folder.iterdir()] == [saved.read_bytes()] and os.environ == before


@pytest.mark.parametrize(
    ("examples", "settings", "words"),
    [
        ([], {}, "at least one example"),
        (torch.ones(IMAGE), {}, "must be a list"),
        ([torch.ones(IMAGE)], {}, r"examples\[0\] must be a tuple of arguments"),
        ([{1: torch.ones(IMAGE)}], {}, "0, 1 and so on"),
        ([(torch.ones(IMAGE),)], {"constant_weight": True}, "constant_weights"),
        ([(torch.ones(IMAGE),)], {"post_grad_custom_pre_pass": print}, "only plain options"),
    ],
)
def test_bad_arguments_are_refused_at_once(examples, settings, words, tmp_path):
    with pytest.raises(fe_tuner.ArgumentError, match=words):
        save(another_model(), tmp_path / "model.zip", examples, **settings)
    assert not WithEntries.tuned and not (tmp_path / "model.zip").exists()


def test_only_a_bundle_is_replaced_and_a_bad_folder_is_refused_at_once(tmp_path):
    torch.save((model := another_model()).state_dict(), weights := tmp_path / "weights.zip")
    for path, words in ((weights, "only a bundle is replaced"), (weights / "model.zip", "cannot write")):
        with pytest.raises(fe_tuner.Error, match=words):
            save(model, path, [(torch.ones(IMAGE),)])
    assert torch.load(weights).keys() == model.state_dict().keys() and not WithEntries.tuned


def test_an_example_that_the_model_refuses_raises_the_models_own_error(tmp_path, said):
    with pytest.raises(RuntimeError, match="channels"):
        save(another_model(), tmp_path / "model.zip", [(torch.ones(2, 5, 8, 8),)])
    assert "only plans" not in said.text and not (tmp_path / "model.zip").exists()
