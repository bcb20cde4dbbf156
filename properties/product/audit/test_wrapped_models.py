"""However a model is written, wrapped or fed, the audit gives the plain model's figures."""

import copy
import dataclasses
import warnings
from collections import namedtuple
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images, seeded
from worldlemma.audit.measures.measuring_mode import measuring_mode
from worldlemma.audit.measures.modules import modules_of

BYTES = (255 * images(8, size=20)).round().byte()  # too many entries for a dense Jacobian
X = BYTES / 255
CPU = torch.device("cpu")


def network():
    layers = seeded(lambda: [nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Linear(100, 6)])
    built = nn.Sequential(*layers[:2], nn.SiLU(inplace=True), nn.Flatten(), layers[2], nn.Dropout())
    return built.half().float()  # so that half precision holds the same weights


def figures(encoder, inputs=X):
    m = wl.audit_encoder(encoder, inputs)
    return m.sigma_max, m.condition, m.tc, m.lee


@cache
def plain():
    # Lanczos stops at a residual of 1%, which leaves σ_max good to about 1e-3.
    return pytest.approx(figures(network()), rel=2e-3)


def inside(context):
    def wrap(net):
        def encode(x):
            with context():
                return net(x).float()

        return encode

    return wrap


def scripted(net):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        return torch.jit.script(net)


def built_lazily(net):
    lazy = nn.Sequential(nn.LazyConv2d(4, 4, 4), *net[1:])
    lazy.load_state_dict(net.state_dict())
    return lazy


class Agent(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.unused = net, nn.LazyLinear(2)

    def encode(self, inputs):
        return self.net(inputs)


Posterior = namedtuple("Posterior", ["sample", "mean"])
Output = dataclasses.make_dataclass("Output", ["loss", "attention", "last_hidden_state"])

WRAPPERS = {
    "autocast": inside(lambda: torch.autocast("cpu", dtype=torch.bfloat16)),
    "no_grad": inside(torch.no_grad),
    "inference_mode": inside(torch.inference_mode),
    "loaded in inference_mode": torch.inference_mode()(copy.deepcopy),
    "half": lambda net: (net.half(), lambda x: net(x.half()))[1],
    "double": lambda net: (net.double(), lambda x: net(x.double()))[1],
    "half detached": lambda net: lambda x: (net(x) + net(x).detach()) / 2,
    "data": lambda net: lambda x: net(x.data),
    "checkpoint": lambda net: lambda x: checkpoint(net, x, use_reentrant=False),
    "reentrant checkpoint": lambda net: lambda x: checkpoint(net, x, use_reentrant=True),
    "script": scripted,
    "parallel": lambda net: nn.DataParallel(Agent(net)),
    "lazy": built_lazily,
    "forward": lambda net: lambda x: net[5].forward(net[2:5](net[1].forward(net[0](x)))),
    "plain object": lambda net: SimpleNamespace(parts={"net": net}, encode=lambda x: net(x)),
    "tuple": lambda net: lambda x: (net(x), torch.rand(len(x), 2)),
    "named tuple": lambda net: lambda x: Posterior(torch.rand(len(x), 2), net(x)),
    "dictionary": lambda net: lambda x: {"out": net(x), "loss": x.sum(), "cache": None},
    "dataclass": lambda net: lambda x: Output(None, x, net(x)),
    "normal": lambda net: lambda x: distributions.Independent(distributions.Normal(net(x), 1), 1),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_has_the_plain_ones_figures(wrap):
    net = network()
    assert figures(wrap(net)) == plain()
    assert not net[1].running_mean.any()


FEEDS = {
    "float64": (lambda net: lambda x: net(x.float()), X.double().numpy()),
    "bytes": (lambda net: lambda x: net(x.float() / 255), BYTES),
    "either": (lambda net: lambda x: net(x if x.is_floating_point() else x / 255), BYTES),
    "channels last": (
        lambda net: lambda x: net(x.permute(0, 3, 1, 2) / 255),
        BYTES.permute(0, 2, 3, 1).numpy(),
    ),
    "dictionary": (
        lambda net: lambda o: net(o["pixels"] / 255) + o["level"][:, None] - o["speed"],
        {"level": np.arange(8), "pixels": BYTES, "speed": np.arange(8.0)[:, None]},
    ),
}


@pytest.mark.parametrize(("wrap", "inputs"), FEEDS.values(), ids=FEEDS)
def test_observations_in_any_form_give_the_same_figures(wrap, inputs):
    assert figures(wrap(network()), inputs) == plain()


def test_the_floats_of_a_dictionary_are_moved_together_and_its_codes_are_held():
    table = seeded(lambda: nn.Embedding(8, 1))
    observations = {"a": gaussian(8, 2), "task": torch.arange(8), "b": gaussian(8, seed=1)}
    m = wl.audit_encoder(
        lambda o: torch.cat([o["a"], table(o["task"]), 5 * o["b"][:, None]], 1), observations
    )
    assert (m.sigma_max, m.condition) == pytest.approx((5, 5), rel=1e-4)
    assert "along a, b, with task held" in m.notes[0]


def test_integers_that_count_have_derivatives_and_those_that_are_codes_do_not():
    codes, table = torch.arange(64).view(64, 1) % 8, seeded(lambda: nn.Embedding(8, 3))
    assert wl.audit_encoder(lambda x: x.float() / 4, 1000 * codes).probe_max == pytest.approx(0.25)
    m = wl.audit_encoder(table, codes)
    assert wl.audit_encoder(lambda x: table(x.long()), codes[:, 0]) == m
    assert (
        "jumps" in wl.audit_encoder(lambda x: table(x.long()), codes + 0.0).unmeasured["condition"]
    )
    assert m.spread == pytest.approx(table(codes).var(0).sum().sqrt().item())
    assert m.kappa is m.sigma_max is None
    assert "codes" in m.unmeasured["sigma_max"]


def test_a_categorical_is_measured_by_its_probabilities():
    x = gaussian(8, 3)
    found = wl.audit_encoder(lambda x: distributions.Categorical(logits=x), x)
    assert found.sigma_max == pytest.approx(wl.audit_encoder(nn.Softmax(1), x).sigma_max, rel=1e-4)


def test_attention_has_exact_derivatives():
    layer = seeded(lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    assert not wl.audit_encoder(lambda x: layer(x.view(-1, 2, 4)), gaussian(4, 8)).notes


def doubling(backward):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return 2 * x

        @staticmethod
        def backward(_context, gradient):
            return backward(gradient)

    return Doubling.apply


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), RuntimeError("no op")])
@pytest.mark.parametrize("successes", [0, 4])
def test_a_failure_of_the_backward_pass_is_quoted_and_costs_only_what_needs_it(error, successes):
    remaining = iter(range(successes))

    def backward(gradient):
        if next(remaining, None) is None:
            raise error
        return 2 * gradient

    m = wl.audit_encoder(doubling(backward), images(16, size=20))
    assert str(error) in m.unmeasured["sigma_max"]
    assert m.condition == pytest.approx(1, rel=1e-2)


def test_a_surrogate_gradient_is_not_taken_for_the_derivative():
    m = wl.audit_encoder(doubling(lambda gradient: gradient), gaussian(8, 4))
    assert m.sigma_max == pytest.approx(2, rel=1e-3)


def test_an_encoder_that_fails_just_off_its_inputs_keeps_its_other_figures():
    m = wl.audit_encoder(torch.sqrt, torch.eye(4).repeat(16, 1))
    assert "NaN" in m.unmeasured["kappa"]
    assert m.spread == pytest.approx(np.sqrt(3 / 4 * 64 / 63))


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_the_old_precision_switches_can_be_read_and_are_restored(precision, device):
    def switches():
        old = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        return *old, torch.get_float32_matmul_precision(), torch.backends.cudnn.conv.fp32_precision

    with measuring_mode(None, CPU, torch.float32):  # which undoes this test's own settings
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = True
        before, seen = switches(), set()
        wl.audit_encoder(lambda x: seen.add(switches()) or x, gaussian(4, 2), device=device)
        assert seen == {(False, False, "highest", "ieee")}
        assert switches() == before


def test_draws_depend_on_the_seed_alone_and_leave_the_callers_generator():
    def draw(seed):
        before = torch.get_rng_state()
        with measuring_mode(None, CPU, torch.float32, seed):
            drawn = torch.rand(())
        assert torch.equal(torch.get_rng_state(), before)
        torch.rand(())
        return drawn

    assert draw(1) == draw(1) != draw(2)


def test_every_module_of_an_agent_is_listed_once():
    net, critics = network(), [nn.Linear(2, 1), nn.Linear(2, 1)]
    agent = SimpleNamespace(first=net[0], net=nn.DataParallel(net), critics=critics, torch=torch)
    agent.itself = agent
    assert modules_of(agent) == {"net": net, "critics.0": critics[0], "critics.1": critics[1]}
    with pytest.raises(wl.InputError, match="holds the modules net, critics"):
        wl.audit_encoder(agent, X)
