import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

import fe_tuner
from fe_tuner.gpu.system import driver

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def why_no_gpu():
    try:
        driver.gpu_count()
    except fe_tuner.SetupError:
        return "needs an NVIDIA GPU"
    return None if importlib.util.find_spec("torch") else "needs PyTorch, to compare with"


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # each worker's OpenMP threads would spin on the others' cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "swaps_loras" not in item.name)  # it takes as long as the rest do on 16 cores
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked and (reason := why_no_gpu()):
        for item in marked:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test, and every process that it starts, gets an empty cache."""
    monkeypatch.setenv("FE_TUNER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def gpu_may_be_shared(request, monkeypatch):
    """Tests run side by side, and those that look at warnings are not about that."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("fe_tuner.workers.remote_gpu._warned", set(range(64)))
        if "PYTEST_XDIST_WORKER" in os.environ:  # the cores are busy with other tests
            monkeypatch.setattr("fe_tuner.workers.triton_pool.spare_cores", lambda: 2)


@pytest.fixture
def fresh_compiler():
    import torch

    torch.compiler.reset()
    torch.backends.cuda.matmul.allow_tf32 = True  # or float32 linear layers are left alone
    with torch.no_grad():
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def without_inductor(monkeypatch):
    """Runs the rewritten graph as it is, which spares the C++ compiler's seconds."""
    from fe_tuner.pytorch import private
    from fe_tuner.pytorch.compile.rehearsal import interpreted

    monkeypatch.setattr(private.compiler(), "compile_inner", lambda module, inputs, **settings: interpreted(module))


@pytest.fixture
def small_layers_make_sums(monkeypatch):
    monkeypatch.setattr("fe_tuner.pytorch.compile.fusing.sums.FEWEST_BYTES", 0)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def conv2d_has_plans(monkeypatch):
    """On the CPU, each pass of conv2d gets a stand-in for a plan. Gives the list of the graphs that those have run."""
    from torch_cases import with_stand_in_plans

    from fe_tuner.pytorch import aten, native
    from fe_tuner.pytorch.eager.router import Router

    def compute(graph, *tensors):
        ran.append(graph)
        return native.convolution(graph, *tensors)

    def route(self, function, operands, settings, eager):
        call = aten.describe(function, operands, settings, None)
        found = with_stand_in_plans(call, operands, call.graphs, eager, compute) if function.name == "conv2d" else None
        return call, found, ((function.name, "plan" if found else "PyTorch", ""),)

    ran = []
    monkeypatch.setattr(Router, "_route", route)
    return ran
