"""The operations written out as loops in NumPy."""

import numpy as np


class NumpyMemory:
    xp = np

    def __init__(self, graph):
        self.arrays = {tensor.name: np.full(tensor.shape, np.nan) for tensor in graph.inputs + graph.outputs}
        self.random = np.random.default_rng(0)

    def read(self, tensor, *indices):
        indices = np.broadcast_arrays(*indices)
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, tensor.shape)], axis=0)
        return np.where(inside, self.arrays[tensor.name][tuple(index * inside for index in indices)], 0.0)

    def write(self, tensor, values, *indices):
        self.arrays[tensor.name][indices] = values.reshape(np.broadcast_shapes(*map(np.shape, indices)))

    def randomize(self, tensor, mean=0.0, deviation=1.0):
        self.arrays[tensor.name][...] = self.random.normal(mean, deviation, tensor.shape)


def convolve_by_definition(graph, arrays):
    image, weights, response = (arrays[tensor.name] for tensor in graph.tensors)
    filters, channels = len(weights) // graph.groups, weights.shape[1]
    for position in np.ndindex(response.shape[2:]):
        for tap in np.ndindex(weights.shape[2:]):
            geometry = zip(position, tap, graph.stride, graph.padding, graph.dilation)
            pixel = [p * step - before + r * gap for p, r, step, (before, _), gap in geometry]
            if not all(0 <= index < size for index, size in zip(pixel, image.shape[2:])):
                continue
            for group in range(graph.groups):
                c, k = slice(group * channels, (group + 1) * channels), slice(group * filters, (group + 1) * filters)
                x, w, y = image[:, c, *pixel], weights[k, :, *tap], response[:, k, *position]
                if graph.op == "conv":
                    y += x @ w.T
                elif graph.op == "conv_wgrad":
                    w += y.T @ x
                else:
                    x += y @ w
    return {tensor.name: array for tensor, array in zip(graph.tensors, (image, weights, response))}


def attend_by_definition(graph, arrays):
    q, k, v = (arrays[name] for name in "qkv")
    results = {name: np.zeros(graph.tensors[name].shape) for name in ("o", "dq", "dk", "dv")}
    results["stats"] = np.full(graph.tensors["stats"].shape, -np.inf)
    for b, h, s in np.ndindex(q.shape[:3]):
        g = h // (q.shape[1] // k.shape[1])
        queries, keys = (int(arrays[n][b]) for n in ("q_len", "kv_len")) if graph.lengths else (q.shape[2], k.shape[2])
        seen = {None: keys, "top_left": min(keys, s + 1), "bottom_right": keys - queries + s + 1}[graph.causal]
        if s >= queries or seen <= 0:
            continue
        weights = np.exp(k[b, g, :seen] @ q[b, h, s] * graph.score_scale)
        p = weights / weights.sum()
        results["o"][b, h, s], results["stats"][b, h, s] = p @ v[b, g, :seen], np.log(weights.sum())
        if graph.op == "sdpa_backward":
            do = arrays["do"][b, h, s]
            ds = (np.diag(p) - np.outer(p, p)) @ (v[b, g, :seen] @ do) * graph.score_scale
            results["dq"][b, h, s] = ds @ k[b, g, :seen]
            results["dk"][b, g, :seen] += np.outer(ds, q[b, h, s])
            results["dv"][b, g, :seen] += np.outer(p, do)
    return results


def evaluate(graph, inputs):
    arrays = inputs | {tensor.name: np.zeros(tensor.shape) for tensor in graph.outputs}
    results = (attend_by_definition if "sdpa" in graph.op else convolve_by_definition)(graph, arrays)
    return {tensor.name: results[tensor.name] for tensor in graph.outputs}


def solved(graph, hard=False, **inputs):
    memory = NumpyMemory(graph)
    graph.fill_inputs(memory, hard)
    memory.arrays |= {name: np.array(value, dtype=float) for name, value in inputs.items()}
    memory.arrays |= evaluate(graph, memory.arrays)
    return memory
