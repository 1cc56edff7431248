import random
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

from softleap.layers.kinds import Activation, Flatten, Gate, Linear, Squeeze
from softleap.layers.stack import stack_of


class Written(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 1, bias=False)
        self.gate = nn.Parameter(torch.ones(3))
        self.body, self.seen = body, []

    def forward(self, x, mask=None):
        return self.body(self, x if mask is None else x * mask)


def test_a_lone_layer_and_a_sequence():
    assert stack_of(nn.Linear(2, 1)) == [Linear("weight", "bias")]
    inner = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.2), nn.Dropout())
    model = nn.Sequential(nn.Flatten(), inner)
    assert stack_of(model) is None  # dropout is on
    assert stack_of(model.eval()) == [
        Flatten(),
        Linear("1.0.weight", "1.0.bias"),
        Activation("leaky_relu", (0.2,)),
    ]


def test_functions_methods_and_gates():
    def body(m, x):
        x = functional.gelu(m.a(m.gate * x.view(x.size(0), -1)), approximate="tanh")
        x = functional.dropout(x.tanh(), 0.5, m.training)
        return functional.linear(torch.relu(x), m.b.weight).squeeze(-1)

    assert stack_of(Written(body).eval()) == [
        Flatten(),
        Gate("gate"),
        Linear("a.weight", "a.bias"),
        Activation("gelu_tanh"),
        Activation("tanh"),
        Activation("relu"),
        Linear("b.weight", None),
        Squeeze(-1),
    ]


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.a(x) + x,
        lambda m, x: m.a(x) * 2,
        lambda m, x: (m.a(x),),
        lambda m, x: m.a(x) if x.sum() > 0 else x,
        lambda m, x: m.a(x) if random.random() < 2 else x,
        lambda m, x: m.a(x) * torch.randn(3),
        lambda m, x: m.seen.append(x) or m.a(x),
        lambda m, x: [m.a(x), x][1],
    ],
)
def test_anything_else_is_declined_and_left_alone(body):
    model = Written(body)
    names = set(vars(model))
    assert stack_of(model) is None
    assert model.seen == [] and set(vars(model)) == names


@pytest.mark.parametrize("hooked", ["", "a"])
def test_a_hook_may_change_the_result(hooked):
    model = Written(lambda m, x: m.a(x))
    model.get_submodule(hooked).register_forward_hook(lambda module, x, y: 2 * y)
    assert stack_of(model) is None


def test_other_threads_run_their_modules_during_a_trace():
    other, results = nn.Linear(3, 2), []

    def body(m, x):
        thread = threading.Thread(target=lambda: results.append(other(torch.ones(3))))
        thread.start()
        thread.join()
        return m.a(x)

    assert stack_of(Written(body)) == [Linear("a.weight", "a.bias")]
    assert torch.equal(results[0], other(torch.ones(3)))
