"""The loader, in child processes on the real wheels. A test damages its own venv of links, never the real one."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
from support import ROOT

import fe_tuner
from fe_tuner.gpu.system import loader

CUDNN_WHEEL = loader.installed(r"nvidia-cudnn-cu\d+")
CUDA = max((int(name[-2:]) for name in CUDNN_WHEEL), default=12)
VERSION = next((package.version for package in CUDNN_WHEEL.values()), "")
RELEASE = VERSION.rpartition(".")[0]
NVRTC_WHEEL = "nvidia-cuda-nvrtc-cu12" if CUDA == 12 else "nvidia-cuda-nvrtc"
CUDA_LIBRARIES = [f"lib{name}.so.{CUDA}" for name in ("cudart", "nvrtc", "cublasLt", "cublas")]

needs_wheels = pytest.mark.skipif(len(CUDNN_WHEEL) != 1, reason="needs the cu12 or the cu13 extra")
pytestmark = needs_wheels

PRELUDE = """
import json, os, sys
from pathlib import Path
import fe_tuner
from fe_tuner.gpu.system import loader

def report(value):
    print(json.dumps(value, default=str))

def refusal(call):
    try:
        call()
    except fe_tuner.SetupError as error:
        return str(error)

def mapped():
    paths = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
    return sorted(p for p in paths if Path(p).name.startswith(("libcudnn", "libcudart", "libnvrtc", "libcublas")))
"""


class Install:
    """A venv of links to the installed packages, without PyTorch, whose processes see no GPU."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self.cudnn = self.site / "nvidia" / "cudnn" / "lib"
        (self.site / "fe_tuner").symlink_to(Path(fe_tuner.__file__).parent)
        for base in (Path(base).absolute() for base in sys.path if any(Path(base).glob("*.dist-info"))):
            for source in base.iterdir():
                # NVIDIA's files are linked one by one, so that a test can take one away.
                for file in source.rglob("*") if source.name == "nvidia" else [source]:
                    link = self.site / file.relative_to(base)
                    if source.name == "nvidia" and file.is_dir():
                        link.mkdir(parents=True, exist_ok=True)
                    elif not link.exists() and not source.name.startswith("torch"):
                        link.parent.mkdir(exist_ok=True)
                        link.symlink_to(file)

    def file(self, name):
        (path,) = self.site.glob(f"nvidia/*/lib/{name}")
        return path

    def wheel_files(self):
        return {str(path.resolve()) for path in self.site.glob("nvidia/*/lib/*")}

    def forget(self, package):
        (metadata,) = self.site.glob(f"{package.replace('-', '_')}-*.dist-info")
        metadata.unlink()

    def remove_cudnn(self):
        shutil.rmtree(self.cudnn.parent)
        self.forget(f"nvidia-cudnn-cu{CUDA}")

    def python(self, *arguments, status=0, **environment):
        inherited = {k: v for k, v in os.environ.items() if not re.match("PYTHONPATH|LD_|CUDA_|CUDNN_|CONDA_", k)}
        done = subprocess.run(
            [self.folder / "bin" / "python", *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | {name: str(value) for name, value in environment.items()},
            timeout=500,
        )
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
        assert "Traceback" not in done.stderr
        return done

    def run(self, code, *arguments, **environment):
        """What the code passes to `report`."""
        return json.loads(self.python("-c", PRELUDE + textwrap.dedent(code), *arguments, **environment).stdout)


def skip_if_the_system_has(name, major):
    file = f"lib{name}.so.{major}"
    if ctypes.util.find_library(name) or any(Path("/usr/local/cuda").glob(f"lib*/{file}")):
        pytest.skip(f"the system has its own lib{name}, which cannot be hidden")


def stand_in(path, source="", *options):
    """Build a tiny shared library."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, to build a stand-in library")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # never write through a link to the real file
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def old_cudnn(folder, names=("libcudnn.so.9", "libcudnn_graph.so.9", "libcudnn_ops.so.9"), cuda=CUDA):
    """Stand-ins that call themselves cuDNN 9.1.2."""
    source = f"long cudnnGetVersion() {{ return 90102; }} long cudnnGetCudartVersion() {{ return {cuda}000; }}"
    for name in names:
        stand_in(folder / name, source)
    return folder


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path / "venv")


def test_libraries_load_in_dependency_order(install):
    names = [Path(path).name for path in install.run("loader.libraries(); report(list(loader._handles))")]
    parts = {path.name for path in install.cudnn.glob("libcudnn*.so.9")}
    assert names[:3] == ["libcudnn.so.9", "libcudnn_graph.so.9", "libcudnn_ops.so.9"]
    assert set(names[: len(parts)]) == parts
    assert [name for name in names[len(parts) :] if "builtins" not in name] == CUDA_LIBRARIES
    assert "builtins" in names[names.index(f"libnvrtc.so.{CUDA}") - 1]


def test_a_library_that_needs_a_later_one_is_retried_and_a_hopeless_one_is_given_up(install, tmp_path):
    needed = stand_in(tmp_path / "libneeded.so", "int needed() { return 1; }")
    needy = stand_in(tmp_path / "libneedy.so", "int needed(); int needy() { return needed(); }", needed)
    absent = tmp_path / "libabsent.so"
    failures, order = install.run(
        "report([loader.load_in_order(sys.argv[1:]), list(loader._handles)])", needy, absent, needed
    )
    assert order == [str(needed), str(needy)]
    assert list(failures) == [str(absent)]
    assert "No such file" in failures[str(absent)]


def test_loading_again_and_from_many_threads_changes_nothing(install):
    results = install.run("""
        from concurrent.futures import ThreadPoolExecutor
        def load(_):
            return [id(loader.libraries()), id(loader.frontend()), id(loader.cupy()), list(loader._handles), mapped()]
        report([*ThreadPoolExecutor(4).map(load, range(4)), load(0)])
    """)
    assert results == [results[0]] * 5


def test_the_wheels_load_with_no_ld_library_path(install):
    software, backend, files, variable = install.run("""
        loader.cupy()
        report([loader.software(), loader.frontend().backend_version_string(), mapped(), os.getenv("LD_LIBRARY_PATH")])
    """)
    assert (software[0], software[2], backend, variable) == (RELEASE, CUDA, RELEASE, None)
    assert {"libcudnn.so.9", *CUDA_LIBRARIES} <= {Path(file).name for file in files}
    assert set(files) <= install.wheel_files()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("libcudnn.so.9", "deleted"),
        ("libcudnn.so.9", "emptied"),
        ("libcudnn_graph.so.9", "deleted"),
        ("libcudnn_cnn.so.9", "emptied"),
        (f"libnvrtc.so.{CUDA}", "deleted"),
        (f"libcublas.so.{CUDA}", "emptied"),
    ],
)
def test_a_failure_names_the_file_and_a_retry_succeeds_once_it_is_mended(install, name, damage):
    skip_if_the_system_has(*name.removeprefix("lib").split(".so."))
    file = install.file(name)
    real = file.resolve()
    file.unlink()
    if damage == "emptied":
        file.touch()
    code = """
        first = refusal(loader.cupy)
        Path(sys.argv[2]).unlink(missing_ok=True)
        Path(sys.argv[2]).symlink_to(sys.argv[1])
        report([first, refusal(loader.cupy), loader.software()[0], mapped()])
    """
    first, second, version, files = install.run(code, real, file)
    assert name in first
    assert "Run: pip install --force-reinstall --no-deps nvidia-" in first
    assert (second, version) == (None, RELEASE)
    assert str(real) in files


def test_with_no_gpu_graphs_are_built_and_tuning_is_refused(install):
    key, refusals = install.run("""
        graph = fe_tuner.conv((1, 8, 8, 8), (8, 8, 3, 3))
        report([fe_tuner.sdpa((1, 2, 8, 8)).key, [refusal(lambda: f(graph)) for f in (fe_tuner.tune, fe_tuner.load)]])
    """)
    assert key == fe_tuner.sdpa((1, 2, 8, 8)).key
    assert [refusal.partition(":")[0] for refusal in refusals] == ["no usable GPU"] * 2


@pytest.mark.parametrize("wheels", [True, False])
def test_with_no_gpu_check_works_and_tune_exits_3_with_one_message(install, wheels):
    if not wheels:
        shutil.rmtree(install.site / "nvidia")
    workload = ROOT / "configs" / "resnet50.yaml"
    assert "conv" in {
        row["op"] for row in json.loads(install.python("-m", "fe_tuner", "check", workload, "--json").stdout)
    }
    done = install.python("-m", "fe_tuner", "tune", workload, status=3)
    (message,) = (done.stdout + done.stderr).splitlines()
    assert message.startswith("error: no usable GPU")
    assert message.endswith("fe-tuner tune --replay")


def test_a_missing_cudnn_wheel_is_named(install):
    skip_if_the_system_has("cudnn", 9)
    install.remove_cudnn()
    message = install.run("report(refusal(loader.frontend))")
    assert message.startswith("cuDNN 9 is not installed")
    assert f"Run: pip install 'nvidia-cudnn-cu{CUDA}>=9'" in message


@pytest.mark.parametrize(
    ("call", "module", "package"),
    [("cupy", "cupy", f"cupy-cuda{CUDA}x"), ("frontend", "cudnn", "nvidia-cudnn-frontend")],
)
def test_a_missing_python_package_is_named(install, call, module, package):
    (install.site / module).unlink()
    install.forget(package)
    message = install.run(f"report(refusal(loader.{call}))")
    assert message.startswith(f"cannot import {module}")
    assert f"Run: pip install '{package}>=" in message


def test_a_system_cudnn_serves_when_there_is_no_wheel(install, tmp_path):
    system = tmp_path / "system"
    system.mkdir()
    for file in install.cudnn.glob("*.so.9"):
        # Laid out as a distribution does it. A hard link shows in the process's maps under its own path.
        real = system / file.name.replace(".so.9", f".so.{RELEASE}")
        try:
            real.hardlink_to(file.resolve())
        except OSError:
            real.symlink_to(file.resolve())
        (system / file.name).symlink_to(real.name)
    install.remove_cudnn()
    code = "report([loader.frontend().backend_version_string(), loader.mixed_versions(), mapped()])"
    version, mixed, files = install.run(code, LD_LIBRARY_PATH=system)
    assert (version, mixed) == (RELEASE, None)
    assert {file for file in files if "libcudnn" in Path(file).name} == {str(f.resolve()) for f in system.iterdir()}


def test_another_copy_on_ld_library_path_is_not_mixed_in(install, tmp_path):
    other = old_cudnn(tmp_path / "other", [file.name for file in install.cudnn.glob("*.so.9")])
    for name in CUDA_LIBRARIES:
        stand_in(other / name)
    code = """
        loader.cupy().cuda.nvrtc.getVersion()
        report([loader.frontend().backend_version_string(), mapped(), os.environ["LD_LIBRARY_PATH"]])
    """
    version, files, variable = install.run(code, LD_LIBRARY_PATH=other)
    assert (version, variable) == (RELEASE, str(other))
    assert set(files) <= install.wheel_files()


def test_a_system_copy_of_the_same_release_never_gets_in_silently(install, tmp_path):
    """cuDNN itself opens this name before the wheel's, which the loader cannot prevent."""
    other = old_cudnn(tmp_path / "other", [f"libcudnn_graph.so.{RELEASE}"])
    done = install.python("-c", PRELUDE + "loader.libraries(); report(mapped())", LD_LIBRARY_PATH=other)
    assert (str(other) in done.stdout) == ("more than one cuDNN" in done.stderr)
    assert install.python("-c", PRELUDE + "loader.libraries()").stderr == ""


def test_a_cudnn_that_is_already_loaded_wins_over_the_wheel(install, tmp_path):
    """This is what importing PyTorch first does."""
    other = old_cudnn(tmp_path / "other")
    code = """
        import ctypes
        ctypes.CDLL(sys.argv[1])
        report([loader.software()[0], loader.frontend().backend_version_string(), loader.mixed_versions()])
    """
    assert install.run(code, other / "libcudnn.so.9") == ["9.1.2", "9.1.2", None]


@pytest.mark.parametrize("module", ["cudnn", "cupy"])
def test_the_frontend_or_cupy_may_be_imported_first(install, module):
    same, version, backend, files = install.run(f"""
        import {module} as first
        same = first in (loader.frontend(), loader.cupy())
        report([same, loader.software()[0], loader.frontend().backend_version_string(), mapped()])
    """)
    assert (same, version, backend) == (True, RELEASE, RELEASE)
    assert set(files) <= install.wheel_files()


def test_a_frontend_imported_first_keeps_the_cudnn_that_it_chose(install, tmp_path):
    code = "import cudnn; report([cudnn.backend_version_string(), loader.software()[0], loader.mixed_versions()])"
    assert install.run(code, LD_LIBRARY_PATH=old_cudnn(tmp_path / "other")) == ["9.1.2", "9.1.2", None]


def test_nvrtc_compiles_our_kernels_with_the_wheels_libraries_alone(install):
    cubins, files = install.run("""
        from fe_tuner.gpu.measure import kernels
        from fe_tuner.gpu.runtime.compiler import compile_cubin
        sources = [("", kernels.source())]
        for dtype in ("float16", "bfloat16"):
            (kernel,) = fe_tuner.sdpa((2, 4, 16, 64), dtype=dtype, lengths=True).final_kernels()
            sources.append((kernel.name, kernel.source))
        cubins = [(name, compile_cubin(source, sm)) for name, source in sources for sm in ("8.0", "9.0")]
        report([[[cubin[1:4].decode(), f".text.{name}".encode() in cubin] for name, cubin in cubins], mapped()])
    """)
    assert cubins == [["ELF", True]] * 6
    assert any("libnvrtc-builtins" in file for file in files)
    assert set(files) <= install.wheel_files()


# With no GPU CuPy will not compile for us, so this passes NVRTC the folders that CuPy would, and no others.
COMPILE_WITH_CUPY_HEADERS = r'''
    cupy = loader.cupy()
    from cuda.pathfinder import find_nvidia_header_directory
    own = Path(cupy.__file__).parent / "_core" / "include"
    runtime = find_nvidia_header_directory("cudart")
    folders = [own, *(own / "cupy" / "_cccl").iterdir(), runtime]
    source = """
        #include <cupy/complex.cuh>
        #include <cupy/carray.cuh>
        #include <cupy/atomics.cuh>
        #include <cupy/math_constants.h>
        #include <cuda_fp16.h>
        #include <cuda_bf16.h>
        extern "C" __global__ void total(CArray<__half, 1> a, CArray<__nv_bfloat16, 1> b, double* sum) {
            CUPY_FOR(i, a.size()) atomicAdd(sum, (double)(__half2float(a[i]) * __bfloat162float(b[i])));
        }
    """
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "total.cu", [], [])
    options = ["-arch=sm_80", "--std=c++17", "--device-as-default-execution-space"]
    try:
        nvrtc.compileProgram(program, options + [f"-I{folder}" for folder in folders])
        report([runtime, "compiled" if b".text.total" in nvrtc.getCUBIN(program) else "no kernel"])
    except nvrtc.NVRTCError:
        report([runtime, nvrtc.getProgramLog(program)])
'''


def test_cupys_headers_compile_with_the_wheels_cuda_headers_alone(install):
    """The checker uses CuPy's own elementwise and reduction kernels."""
    runtime, outcome = install.run(COMPILE_WITH_CUPY_HEADERS)
    assert outcome == "compiled"
    headers = install.file(f"libcudart.so.{CUDA}").parent.with_name("include")
    assert Path(runtime).resolve() == headers.resolve()

    # No toolkit stands in for a header that the wheel lacks.
    (headers / "cuda_bf16.h").unlink()
    assert 'source file "cuda_bf16.h"' in install.run(COMPILE_WITH_CUPY_HEADERS)[1]


def test_a_worker_loads_its_callers_libraries_and_not_the_wheels(install, tmp_path):
    """As under a PyTorch that brings its own, for another CUDA major than the wheels'."""
    major = 13 if CUDA == 12 else 12
    other = old_cudnn(tmp_path / "other", cuda=major)
    for name in ("cudart", "nvrtc", "cublasLt", "cublas"):
        stand_in(other / f"lib{name}.so.{major}")
    code = """
        import ctypes, functools
        from fe_tuner.workers.process import Worker
        for file in Path(sys.argv[1]).iterdir():
            ctypes.CDLL(file)
        worker, files = Worker(), functools.partial(loader.mapped_files, "lib(cudnn|cudart|nvrtc|cublas)")
        before, found = worker.call(60, "run", files), worker.call(60, "run", loader.libraries)
        report([before, found, loader.libraries(), worker.call(60, "run", files)])
    """
    before, workers, callers, files = install.run(code, other)
    assert before == []
    assert workers == callers == [str(other), "9.1.2", major, {}]
    assert set(files) == set(map(str, other.iterdir()))


def test_a_worker_of_a_caller_that_has_loaded_nothing_takes_the_wheels(install):
    code = """
        from fe_tuner.workers.process import Worker
        report([Worker().call(60, "run", loader.libraries).version, mapped()])
    """
    assert install.run(code) == [RELEASE, []]
