"""Hand-built graphs, as a user of the frontend writes them."""

from fe_tuner.gpu.system import loader

X = {"dim": [4, 32, 14, 14], "stride": [6272, 1, 448, 32]}
W = {"dim": [32, 32, 3, 3], "stride": [288, 1, 96, 32]}


def conv_plus_residual(order="xwr", slope=0.1, **settings):
    """x and r have one shape, so swapping them would go unnoticed by everything but the result."""
    cudnn = loader.frontend()
    half, single = cudnn.data_type.HALF, cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=half, intermediate_data_type=single, compute_data_type=single, **settings)
    tensors = {name: graph.tensor(name=f"{name} of {order}", **(W if name == "w" else X)) for name in order}
    convolved = graph.conv_fprop(tensors["x"], tensors["w"], padding=[1, 1], stride=[1, 1], dilation=[1, 1])
    tensors["y"] = graph.leaky_relu(graph.add(convolved, tensors["r"]), negative_slope=slope).set_output(True)
    return graph, tensors


def attention(lengths=False, **settings):
    cudnn = loader.frontend()
    half, single = cudnn.data_type.HALF, cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=half, intermediate_data_type=single, compute_data_type=single)
    shape = {"dim": [2, 2, 128, 64], "stride": [16384, 8192, 64, 1]}
    tensors = {name: graph.tensor(name=name, **shape) for name in "qkv"}
    if lengths:
        for name in ("seq_len_q", "seq_len_kv"):
            tensors[name] = graph.tensor([2, 1, 1, 1], [1, 1, 1, 1], cudnn.data_type.INT32, name=name)
    o, _ = graph.sdpa(**tensors, use_padding_mask=lengths, generate_stats=False, **{"attn_scale": 0.125} | settings)
    tensors["o"] = o.set_output(True).set_dim(shape["dim"]).set_stride(shape["stride"])
    return graph, tensors
