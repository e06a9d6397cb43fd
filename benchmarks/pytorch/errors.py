"""How far a model's results are from those in float64: the norm of the error, over the norm of the result."""

import copy

import torch

from benchmarks.pytorch.zoo import Job, loss_of, output_of

Errors = dict[str, dict[str, float]]  # by what is compared, and then by side


def _error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).norm() / exact.norm())


def in_inference(job: Job, built: torch.nn.Module, model: torch.nn.Module, x: torch.Tensor, results: dict) -> Errors:
    """Against the weights as they were `built`, and as `model` has rounded them."""
    results, found = {"eager": job.step(model, x)(), **results}, {}
    for name, each in {"original weights": built, "rounded weights": model}.items():
        with torch.no_grad():
            exact = output_of(copy.deepcopy(each).double().eval(), x.double())
        found[name] = {side: _error(result, exact) for side, result in results.items()}
    return found


def _both_passes(job: Job, model: torch.nn.Module, x: torch.Tensor) -> dict[str, torch.Tensor]:
    with job.autocast(x.device.type):  # which leaves float64 alone
        output = output_of(model, x)
    loss_of(output).backward()
    statistics = [buffer for name, buffer in model.named_buffers() if "running" in name]
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    groups = {"output": [output.detach()], "gradients": gradients, "running statistics": statistics}
    model.zero_grad()
    return {name: torch.cat([each.flatten() for each in tensors]) for name, tensors in groups.items() if tensors}


def in_training(job: Job, x: torch.Tensor, compiled: dict[str, torch.nn.Module]) -> Errors:
    """Each side must have its own copy of the model. All start from the first one's state."""
    eager = copy.deepcopy(next(iter(compiled.values()))._orig_mod)
    for model in compiled.values():
        model._orig_mod.load_state_dict(eager.state_dict())
    exact = _both_passes(job, copy.deepcopy(eager).double(), x.double())
    results = {side: _both_passes(job, model, x.clone()) for side, model in {"eager": eager, **compiled}.items()}
    return {name: {side: _error(own[name], wanted) for side, own in results.items()} for name, wanted in exact.items()}
