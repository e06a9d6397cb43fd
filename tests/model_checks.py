"""Runs a drawn model compiled, eagerly and in float64, and compares all that its caller can see."""

import copy
import math
import re

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_TIMES_EAGERS, _ROUNDINGS = 4, 4
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Side:
    """A copy of the model with its own weights. `noise` stands for roundings of its weights and its input.

    It does so for a norm's input too, where one rounding can outweigh what the mean leaves.
    """

    def __init__(self, drawn, device, compile=None, exact=False, noise=0.0):
        self.drawn, self.device, self.exact, self.noise = drawn, device, exact, noise
        self.model = copy.deepcopy(drawn.model).to(device, drawn.dtype).train(drawn.mode == "training")
        if drawn.channels_last and (layout := _FORMATS.get(drawn.inputs[0].ndim)):
            for weight in self.model.parameters():
                if weight.ndim == drawn.inputs[0].ndim:
                    weight.data = weight.data.contiguous(memory_format=layout)
        if exact:
            for weight in self.model.double().parameters():
                weight.data = self._noisy(weight.data)
            for norm in (each for each in self.model.modules() if "Norm" in type(each).__name__):
                norm.register_forward_pre_hook(lambda _, given: tuple(map(self._noisy, given)))
        self.run = compile(self.model) if compile else self.model

    def _noisy(self, tensor):
        return tensor * (1 + self.noise * torch.randn_like(tensor))

    def change_weights(self):
        """By powers of two, so that every side's are the same. No version counter sees it."""
        for number, weight in enumerate(self.model.parameters()):
            weight.data.mul_((-1, 2, 0.5)[number % 3])

    def step(self, x, before_each_pass=lambda: None):
        """What the caller sees after a call, by name."""
        drawn, trains = self.drawn, self.drawn.mode != "inference"
        x = x.to(self.device, drawn.dtype)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if drawn.channels_last else x
        leaf = (self._noisy(x.double()) if self.exact else x.clone()).requires_grad_(trains)
        autocast = torch.autocast(self.device, drawn.autocast, enabled=bool(drawn.autocast) and not self.exact)
        # The definition must not go through cuDNN, some of whose plans spread a NaN.
        with torch.set_grad_enabled(trains), torch.backends.cudnn.flags(enabled=not self.exact, allow_tf32=True):
            given = leaf.clone()
            before_each_pass()
            with autocast:
                outputs = self.run(given)
            seen = {f"output {n}": output.detach() for n, output in enumerate(outputs)} | {"input": given.detach()}
            if trains:
                self.model.zero_grad()
                loss = sum((y.double() * _pattern(y)).sum() for y in outputs)
                before_each_pass()
                loss.backward()
                leaves = {"input": leaf} | dict(self.model.named_parameters())
                seen |= {f"gradient of {name}": each.grad for name, each in leaves.items() if each.grad is not None}
        return seen | {f"buffer {name}": buffer.clone() for name, buffer in self.model.named_buffers()}

    def repeatable_step(self, x, before_each_pass):
        """A step after which the buffers are put back."""
        before = [buffer.clone() for buffer in self.model.buffers()]
        seen = self.step(x, before_each_pass)
        for buffer, old in zip(self.model.buffers(), before):
            buffer.data.copy_(old)
        return seen


def _pattern(output):
    return torch.arange(output.numel(), device=output.device, dtype=torch.float64).sin().view(output.shape) / 8


def _rounding(drawn, device):
    tf32 = 2**-11 if device == "cuda" else 2**-20
    return max(tf32, torch.finfo(drawn.autocast or drawn.dtype).eps / 2)


def _distance(found, exact):
    """Over the places where the definition is finite."""
    return float((found.double() - exact.double())[exact.isfinite()].norm().nan_to_num(math.inf, math.inf))


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def _faults(found, eager, exact, noisy, rounding):
    if found.keys() != eager.keys():
        yield f"it has {sorted(found.keys() ^ eager.keys())} where eager has not, or the other way round"
    # A gradient that is zero by definition, as a bias's before a norm is, has errors that follow the others' size.
    gradients = [float(value.abs().max()) for name, value in exact.items() if name.startswith("gradient")]
    for name in sorted(found.keys() & eager.keys()):
        ours, theirs, wanted = found[name], eager[name], exact[name]
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            yield f"{name} is {ours.dtype} {list(ours.shape)}, and eager's {theirs.dtype} {list(theirs.shape)}"
        if ours.shape != theirs.shape:
            continue
        if name.startswith("output") and _strides(ours) != _strides(theirs):
            yield f"{name} has other strides: {ours.stride()}, and eager's {theirs.stride()}"
        if (ours.isfinite() & ~wanted.isfinite()).any():
            yield f"{name} is finite in places where the definition is not"
        size = _distance(wanted * 0, wanted) + (max(gradients) if name.startswith("gradient") else 0)
        others = [_distance(each[name], wanted) for each in (eager, *noisy)]
        bound = _TIMES_EAGERS * max(each for each in (0, *others) if each < math.inf) + _ROUNDINGS * rounding * size
        if (error := _distance(ours, wanted)) > bound and (error < math.inf or others[0] < math.inf or name[0] != "g"):
            yield f"{name} is off: by {error / size:.2g}, and eager's by {others[0] / size:.2g}"


@torch._dynamo.config.patch(recompile_limit=64)  # after a graph break, all steps share one forward
def faults_of(drawn, device, compile, before_each_pass=lambda: None, calls=1):
    """What is wrong under `compile`, which takes a model, at each of the three sizes in a row.

    Each size has several `calls`, with other inputs, and what they give is kept until the last is done.
    """
    torch.compiler.reset()
    rounding, found = _rounding(drawn, device), []
    ours, others = Side(drawn, device, compile), [Side(drawn, device)]
    others += [Side(drawn, device, exact=True, noise=noise) for noise in (0, rounding, rounding, rounding)]
    if torch.backends.cuda.matmul.allow_tf32 and any(hasattr(step, "causal") for step in drawn.model.modules()):
        # Eager's fused attention does not use that permission, and so would not show what TF32 costs.
        others.append(Side(drawn, device, lambda model: sdpa_kernel(SDPBackend.MATH)(model.forward)))
    for number, x in enumerate(drawn.inputs):
        if number == 2 and drawn.missing_data:
            x = x.clone()
            x[tuple(size // 2 for size in x.shape)] = math.nan
        for side in (ours, *others) if number and drawn.weights == "changed" else ():
            side.change_weights()
        eager, exact, *noisy = (side.step(x) for side in others)
        kept = [ours.repeatable_step(x.flip(-1) if call % 2 else x, before_each_pass) for call in range(calls - 1)]
        last = ours.step(x, before_each_pass)
        faults = {f"at size {number}, {fault}": "" for fault in _faults(last, eager, exact, noisy, rounding)}
        for call, seen in list(enumerate(kept))[::2]:
            for fault in () if _is_identical(seen, last) else _faults(seen, eager, exact, noisy, rounding):
                faults.setdefault(f"at size {number}, {fault}", f": in call {call}, and not in the last")
        found += [fault + when for fault, when in faults.items()]
    return found


def _is_identical(seen, other):
    def layouts(tensors):
        return {name: (each.dtype, each.shape, each.stride()) for name, each in tensors.items()}

    def values(tensors):
        return torch.cat([each.double().flatten() for each in tensors.values()]).view(torch.int64)

    return layouts(seen) == layouts(other) and torch.equal(values(seen), values(other))


def _is_the_same(fault, other):
    """An error must be of the same size, or a small one of PyTorch's could hide a large one of ours."""
    ours, theirs = (re.match("(.* is off): by (.*?),", each) for each in (fault, other))
    if ours and theirs:
        return ours[1] == theirs[1] and float(ours[2]) <= 1.5 * float(theirs[2])
    return fault == other if fault.startswith("it raises") else fault.partition(":")[0] == other.partition(":")[0]


def own_faults(drawn, device, compile, before_each_pass=lambda: None, calls=1):
    """Those faults that plain `torch.compile` does not have too, and those that it has. A crash is a fault."""

    def all_of(compile):
        try:
            return faults_of(drawn, device, compile, before_each_pass, calls), None
        except Exception as error:  # noqa: BLE001
            cause = getattr(error, "inner_exception", error)  # without the backend's name
            return [f"it raises: {' '.join(str(cause).split())[:400]}"], error

    ours, error = all_of(compile)
    theirs = all_of(lambda model: torch.compile(model, dynamic=drawn.dynamic))[0] if ours else []
    own = [fault for fault in ours if not any(_is_the_same(fault, other) for other in theirs)]
    if error and own:
        raise error
    return own, [fault for fault in ours if fault not in own]
