"""A trained network keeps its outputs under the backend, in float16 too. The weights are timm's resnet18.a1_in1k."""

import copy

import pytest

torch = pytest.importorskip("torch")
hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.torch")

from backend_cases import Net, conv  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402


def _block(net, x):
    return (net.bn2(net.conv2(net.bn1(net.conv1(x)).relu())) + net.downsample(x)).relu()


def block(inputs, outputs):
    stride, norm = outputs // inputs, lambda: nn.BatchNorm2d(outputs)
    shortcut = [conv(inputs, outputs, 1, stride=stride, bias=False), norm()] if stride > 1 else []
    first, second = conv(inputs, outputs, stride=stride, bias=False), conv(outputs, outputs, bias=False)
    return Net(_block, conv1=first, bn1=norm(), conv2=second, bn2=norm(), downsample=nn.Sequential(*shortcut))


def _resnet(net, x):
    x = functional.max_pool2d(net.bn1(net.conv1(x)).relu(), 3, 2, 1)
    return net.fc(net.layer4(net.layer3(net.layer2(net.layer1(x)))).mean((2, 3)))


@pytest.fixture(scope="module")
def trained():
    try:
        file = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("needs huggingface.co, for the weights")
    widths = [64, 64, 128, 256, 512]
    layers = {f"layer{n}": nn.Sequential(block(*widths[n - 1 : n + 1]), block(*[widths[n]] * 2)) for n in range(1, 5)}
    stem = {"conv1": conv(3, 64, 7, stride=2, bias=False), "bn1": nn.BatchNorm2d(64)}
    model = Net(_resnet, **stem, **layers, fc=nn.Linear(512, 1000))
    model.load_state_dict(safetensors.load_file(file))
    return model.eval()


@pytest.mark.parametrize(("dtype", "constant"), [(torch.float16, True), (torch.bfloat16, False)])
@torch.no_grad()
def test_its_error_is_like_eagers(trained, dtype, constant):
    torch.compiler.reset()
    blobs = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    x, model = functional.interpolate(blobs, 96, mode="bicubic"), copy.deepcopy(trained).to(dtype)
    session, exact = ByDefinition(constant), copy.deepcopy(trained).double()(x.double())
    found, eager = session.compile(model)(x.to(dtype)), model(x.to(dtype))
    assert session.calls == 20 and all(graph.arguments["bias"] for graph in session.graphs)
    assert (found - exact).norm() <= 1.5 * (eager - exact).norm()
