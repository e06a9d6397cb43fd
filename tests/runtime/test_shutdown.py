"""The end of a process that still holds plans."""

import subprocess
import sys

PROGRAM = """
import atexit, ctypes
atexit.register(lambda: print(len(executable.launches)))

import fe_tuner
from fe_tuner.gpu.runtime.executor import Executable
from fe_tuner.gpu.system import loader
from fe_tuner.program import CudnnStep, Program

graph, native = fe_tuner.conv((1, 8, 8, 8), (8, 8, 1, 1)), loader.frontend()._compiled_module.backend_graph()
executable = Executable(None, graph, Program.plain(graph, CudnnStep(0)), [native.get_workspace_size], 0)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(executable))  # as a registry in C++ does
"""


def test_a_plan_that_is_held_for_good_outlasts_exit_handlers_and_is_not_reported_as_leaked():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
