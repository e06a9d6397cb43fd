"""`doctor` on the real wheels, with one thing broken at a time."""

import json
import shutil
import tomllib

import pytest
from support import ROOT
from test_loader import (
    CUDA,
    CUDA_LIBRARIES,
    NVRTC_WHEEL,
    RELEASE,
    VERSION,
    Install,
    needs_wheels,
    old_cudnn,
    skip_if_the_system_has,
    stand_in,
)

from fe_tuner.gpu.system import loader

pytestmark = needs_wheels

OTHER = {12: 13, 13: 12}[CUDA]


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path / "venv")


def doctor(install, **environment):
    """The details of what is well and of the faults, each by topic. No GPU is visible, so that is always a fault."""
    report = json.loads(install.python("-m", "fe_tuner", "doctor", "--json", status=3, **environment).stdout)
    assert report["ok"] is False
    well, faults = {}, {}
    for finding in report["findings"]:
        if finding["ok"]:
            well.setdefault(finding["topic"], []).append(finding["detail"])
        else:
            assert finding["topic"] not in faults
            # Anyone could publish a package under our name.
            assert "fe-tuner" not in finding["detail"].partition("pip ")[2].replace("_", "-")
            faults[finding["topic"]] = finding["detail"]
    return well, faults


def add_package(site, name, version, *requirements):
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requirements)]
    (folder / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *fields, ""]))


def driver(folder, version, start=0, query=0):
    source = f"""
        int cuDriverGetVersion(int* version) {{ *version = {version}; return {query}; }}
        int cuInit(int flags) {{ return {start}; }}
        int cuDeviceGetCount(int* count) {{ *count = 1; return 0; }}
    """
    return stand_in(folder / "driver" / "libcuda.so.1", source).parent


def test_a_good_install_lacks_only_a_gpu_and_the_files_really_loaded_are_named(install, tmp_path):
    # One library comes from elsewhere, so a list of the wheels' files would be wrong.
    runtime = install.file(f"libcudart.so.{CUDA}")
    moved = shutil.copy(runtime, tmp_path)
    well, faults = doctor(install, LD_PRELOAD=moved)
    assert list(faults) == ["GPU"]
    assert well["cuDNN"] == [f"{RELEASE} for CUDA {CUDA}"]
    files = [*install.cudnn.glob("*.so.9"), *map(install.file, CUDA_LIBRARIES[1:])]
    assert {moved, *(str(file.resolve()) for file in files)} <= set(well["loaded"])
    assert str(runtime.resolve()) not in well["loaded"]


def test_the_text_puts_faults_last(install):
    *well, last = install.python("-m", "fe_tuner", "doctor", status=3).stdout.splitlines()
    assert {line.split()[0] for line in well} == {"ok"}
    assert last.startswith("FAULT GPU: no usable GPU")


def test_a_preloaded_part_of_another_cudnn(install, tmp_path):
    other = old_cudnn(tmp_path / "other")
    fault = doctor(install, LD_PRELOAD=other / "libcudnn_graph.so.9")[1]["mixed versions"]
    for text in ("9.1.2", RELEASE, str(other), "LD_PRELOAD"):
        assert text in fault


def test_two_versions_in_one_folder(install):
    shutil.rmtree(install.cudnn)
    old_cudnn(install.cudnn)
    stand_in(install.cudnn / "libcudnn_graph.so.9", "long cudnnGetVersion() { return 90500; }")
    fault = doctor(install)[1]["mixed versions"]
    assert "9.1.2, 9.5.0" in fault
    assert fault.endswith(f"pip install --force-reinstall --no-deps nvidia-cudnn-cu{CUDA}=={VERSION}")


@pytest.mark.parametrize(("topic", "name"), [("cuDNN wheel", "nvidia-cudnn-cu{}"), ("CuPy wheel", "cupy-cuda{}x")])
def test_both_wheels_installed(install, topic, name):
    add_package(install.site, name.format(OTHER), "9.1.0")
    faults = doctor(install)[1]
    assert set(faults) == {topic, "GPU"}
    assert faults[topic].endswith(f"pip uninstall -y {name.format(12)} {name.format(13)} && {loader.remedy(12)}")


def test_a_package_seen_twice_is_one_package_and_the_first_copy_counts(install, tmp_path):
    (tmp_path / "alias").symlink_to(install.site)
    add_package(tmp_path / "later", f"nvidia_cudnn_cu{CUDA}", "9.1.0.70")
    (tmp_path / "later" / "interrupted-1.0.dist-info").mkdir()
    well, faults = doctor(install, PYTHONPATH=f"{tmp_path / 'alias'}:{tmp_path / 'later'}")
    assert list(faults) == ["GPU"]
    assert well["cuDNN wheel"] == [f"nvidia-cudnn-cu{CUDA} {VERSION}"]


def test_cupy_for_another_cuda(install):
    install.forget(f"cupy-cuda{CUDA}x")
    add_package(install.site, f"cupy-cuda{OTHER}x", "14.2.0")
    fault = doctor(install)[1]["CUDA major"]
    assert f"pip uninstall -y cupy-cuda{OTHER}x && pip install" in fault
    assert f"'cupy-cuda{CUDA}x>=14'" in fault


@pytest.mark.parametrize("torch", [(f"2.11.0+cu{OTHER}0",), ("2.11.0", f"nvidia-cudnn-cu{OTHER}==9.19.0.56")])
def test_pytorch_for_another_cuda(install, torch):
    add_package(install.site, "torch", *torch)
    fault = doctor(install)[1]["CUDA major"]
    assert fault.startswith(f"PyTorch is for CUDA {OTHER}")
    assert f"uninstall -y cupy-cuda{CUDA}x nvidia-cudnn-cu{CUDA} && pip install 'nvidia-cudnn-cu{OTHER}>=9'" in fault
    assert fault.endswith(" torch")


@pytest.mark.parametrize("torch", ["2.11.0+cpu", f"2.11.0+cu{CUDA}0"])
def test_a_pytorch_that_fits_is_no_fault(install, torch):
    add_package(install.site, "torch", torch)
    assert list(doctor(install)[1]) == ["GPU"]


@pytest.mark.parametrize("where", ["wheel", "system"])
def test_cudnn_8(install, tmp_path, where):
    skip_if_the_system_has("cudnn", 9)
    install.remove_cudnn()
    stand_in((install.cudnn if where == "wheel" else tmp_path) / "libcudnn.so.8")
    fault = doctor(install, LD_LIBRARY_PATH=tmp_path)[1]["libraries"]
    assert fault.startswith("only cuDNN 8 is installed")
    assert f"pip install 'nvidia-cudnn-cu{CUDA}>=9'" in fault  # without the bound, pip would keep version 8


def test_cudnn_for_cuda_11(install):
    install.remove_cudnn()
    old_cudnn(install.cudnn, cuda=11)
    fault = doctor(install)[1]["libraries"]
    assert "is for CUDA 11" in fault
    assert "pip install 'nvidia-cudnn-cu12>=9'" in fault


def test_a_missing_nvrtc(install):
    skip_if_the_system_has("nvrtc", CUDA)
    install.file(f"libnvrtc.so.{CUDA}").unlink()
    install.forget(NVRTC_WHEEL)
    faults = doctor(install)[1]
    assert set(faults) == {"NVRTC", "GPU"}
    assert faults["NVRTC"].startswith(f"NVRTC is missing: libnvrtc.so.{CUDA}")
    assert NVRTC_WHEEL in faults["NVRTC"].partition("Run: pip install ")[2]


def test_a_missing_driver(install, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides a real driver too
    fault = doctor(install, LD_LIBRARY_PATH=tmp_path)[1]["GPU"]
    assert "driver is not installed" in fault
    assert "--gpus all" in fault


def test_an_old_driver(install, tmp_path):
    well, faults = doctor(install, LD_LIBRARY_PATH=driver(tmp_path, 11080))
    assert "driver" not in well
    assert f"supports CUDA 11.8, and cuDNN needs CUDA {CUDA}" in faults["GPU"]
    assert faults["GPU"].endswith(f"Upgrade the driver to {525 if CUDA == 12 else 580} or later")


def test_a_cuda_12_driver_under_cuda_13_is_offered_the_other_extra(install, tmp_path):
    install.remove_cudnn()
    old_cudnn(install.cudnn, cuda=13)
    fault = doctor(install, LD_LIBRARY_PATH=driver(tmp_path, 12080))[1]["GPU"]
    assert "580 or later, or install fe_tuner's cu12 extra" in fault


@pytest.mark.parametrize(
    ("start", "query", "advice"),
    [(100, 0, "Check CUDA_VISIBLE_DEVICES"), (803, 0, "(CUDA error 803). Check nvidia-smi"), (34, 34, "stubs folder")],
)
def test_a_driver_that_does_not_start(install, tmp_path, start, query, advice):
    assert advice in doctor(install, LD_LIBRARY_PATH=driver(tmp_path, 0 if query else 13000, start, query))[1]["GPU"]


@pytest.mark.parametrize("cuda", [12, 13])
def test_remedies_ask_for_the_same_cudnn_and_cupy_as_the_extras(cuda):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][f"cu{cuda}"]
    cudnn, cupy = (line for line in extra if line.startswith(("nvidia-cudnn", "cupy")))
    assert loader.remedy(cuda).startswith(f"pip install '{cudnn}' '{cupy}'")
