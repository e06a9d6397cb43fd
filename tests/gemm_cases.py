"""Small random graphs for the products in Triton and Gluon, each with one of its programs."""

from feature_cases import PRODUCTS, fused, summed
from form_cases import for_tensor_cores
from support import small_convolution

from fe_tuner.candidates import implicit_gemm

KERNELS_AND_TYPES = [("gathering_gemm", dtype) for dtype in ("float16", "bfloat16", "float32")]
KERNELS_AND_TYPES += [("patch_gemm", "float16"), ("patch_gemm", "bfloat16")]


def _with_taps(random, dtype, sizes):
    """A convolution that the kernels take as it is, mostly with several taps."""
    groups, kind = random.choice([1, 1, 1, 2, 6]), {"ops": ["conv"], "dtypes": [dtype], "layouts": ["nhwc"]}
    channels, filters = ([8, 16, 24, 40, 96, 136], [8, 16, 24, 48, 72, 96]) if groups == 1 else ([8, 16, 24], [8, 16])
    return fused(
        random, small_convolution(random, channels, filters, [groups], taps=[1, 2, 3, 3, 5], sizes=sizes, **kind)
    )


def has_kernel(program, name):
    return any(kernel.name == name for kernel in program.kernels)


def drawn(random, kernel, dtype, gpu, sizes=None, is_wanted=lambda program: True):
    """A graph, and any of its programs that has this kernel. With few SMs, a block takes several boxes."""
    while True:
        if kernel == "patch_gemm" and random.random() < 0.8:
            graph = _with_taps(random, dtype, sizes)
        else:
            graph = for_tensor_cores(random, dtypes=[dtype], sizes=sizes)
        own_gpu = gpu._replace(sm_count=random.choice([1, 2, gpu.sm_count]))
        programs = [candidate.program for candidate in implicit_gemm.candidates(graph, own_gpu, most=500)]
        if found := [each for each in programs if has_kernel(each, kernel) and is_wanted(each)]:
            return graph, random.choice(found)


def drawn_with_sums(random, kernel, dtype, gpu, sizes=None, is_wanted=lambda program: True):
    """Like `drawn`, with a product that makes the sums itself."""
    while True:
        graph, _ = drawn(random, kernel, dtype, gpu, sizes)
        if graph.op in PRODUCTS and graph.layout != "nchw":
            graph, own_gpu = summed(random, graph), gpu._replace(sm_count=random.choice([1, 2, gpu.sm_count]))
            programs = [each.program for each in implicit_gemm.candidates_with_sums(graph, own_gpu, most=500)]
            if found := [each for each in programs if has_kernel(each, kernel) and is_wanted(each)]:
                return graph, random.choice(found)
