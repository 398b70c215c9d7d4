"""Ways in which a tracer changes or crashes a correct program.

The fused Transformer path, threads and workers are in test_pytorch.py, and the compiler's traps
are in test_compile.py.
"""

import copy
import io
import json
import math
import pickle
import warnings

import numpy
import pytest
import torch
from compatibility.harness import (
    STEPS,
    Net,
    assert_clean,
    assert_invisible,
    assert_located,
    assert_supported,
    fit,
)
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import gradproof


def test_the_in_place_error_is_still_raised():
    def train():
        out = nn.Linear(4, 4)(torch.ones(4)).sigmoid()
        out.mul_(2)  # fault: inplace-overwrite
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            out.sum().backward()

    assert_located(assert_invisible(train))


def test_a_fused_step_before_backward_is_a_hidden_write():
    def train():
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        first, second = model(torch.randn(8, 4)), model(torch.randn(8, 4))
        first.backward()
        optimizer.step()  # fault: hidden-write|inplace-overwrite
        optimizer.zero_grad()
        try:
            second.backward()
        except RuntimeError as error:  # where fused optimizers do bump the version
            assert "inplace" in str(error)

    assert_located(assert_invisible(train))


def test_the_users_saved_tensor_hooks_run_as_often():
    def train(fault):
        calls = []
        hooks = (lambda t: calls.append(0) or t.detach()), (lambda t: calls.append(1) or t)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            return fit(Net(fault)), calls

    assert_supported(train)


def test_backward_hooks_fire_once():
    def train(fault):
        model, calls = Net(fault), []
        model.head.weight.register_hook(lambda grad: calls.append(grad.clone()))
        model.body[2].register_full_backward_hook(lambda *_: calls.append(1))
        return fit(model), calls

    assert_supported(train)


def test_tensors_can_be_swapped():
    def train(fault):
        with torch.device("meta"):
            model = Net(fault)
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.to_empty(device="cpu").load_state_dict(Net().state_dict())
            model.double().float()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        return fit(model)

    assert_supported(train)


def test_nothing_leaks_into_a_checkpoint():
    def train():
        model, file = Net(), io.BytesIO()
        fit(model)
        hidden = model.body(torch.ones(4))
        assert vars(hidden) == vars(model.head.weight) == {}
        torch.save([model.body, hidden, torch.from_numpy(numpy.ones(2))], file)
        return file.getvalue() + pickle.dumps(torch.from_numpy)

    with gradproof.watch():
        assert b"gradproof" not in train()


@pytest.mark.parametrize(
    "warn",
    [
        lambda x: torch.tensor(x),
        lambda x: nn.functional.softmax(x),
        lambda x: nn.MSELoss()(x, x[0]),
        lambda x: (x * 2).grad,
        lambda x: x.flatten().T.view(1, 2, 2).T,
        lambda x: torch.from_numpy(numpy.broadcast_to(numpy.ones(1), (2,))),
    ],
    ids=["C++", "stacklevel", "module", "grad", "property", "from_numpy"],
)
def test_warnings_point_where_they_did(warn):
    def places():
        torch.set_warn_always(True)
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                warn(torch.ones(2, 2, requires_grad=True))
        finally:
            torch.set_warn_always(False)
        return [(each.filename, each.lineno, str(each.message)) for each in caught]

    expected = places()
    with gradproof.watch():
        assert places() == expected != []


def test_inference_tensors():
    def train(fault):
        teacher, model = nn.Linear(4, 4), Net(fault)

        def loss(x):
            with torch.inference_mode():
                features = teacher(x).mul_(2)
                features[0] = nn.Linear(4, 4)(features)[0]
            return model(features.clone()) + model(x + features)

        return fit(model, loss)

    assert_supported(train)


def test_a_view_changed_under_no_grad_raises_only_when_it_would():
    def train():
        base = nn.Linear(4, 4)(torch.ones(4))
        first, _ = base.chunk(2)
        with torch.no_grad():
            base.add_(1)
            return first * 2, first.detach()

    assert_invisible(train)


def test_values_that_leave_are_the_plain_ones():
    with gradproof.watch():
        loss = Net()(torch.ones(4))
        left = loss.item(), loss.tolist(), math.exp(loss.detach()), loss.detach().numpy()
    assert [type(each) for each in left] == [float, float, float, numpy.ndarray]
    assert json.loads(json.dumps(left[0])) == left[0]


@pytest.mark.parametrize("aliased", [False, True])
def test_a_straight_through_function_is_one_operation(aliased):
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad

    alias = Round.apply

    class Quantised(nn.Linear):
        def forward(self, x):
            return (alias if aliased else Round.apply)(4 * super().forward(x))

    assert_supported(lambda fault: fit(Net(fault, Quantised(4, 4))))


def test_an_old_alias_is_checked_or_listed_and_not_blamed_for_numpy():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(numpy.sin(x.detach().numpy()))

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos() * factor

    alias = Sine.apply

    class Wavy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + alias(super().forward(x))

    factor = 1
    assert_supported(lambda fault: fit(Net(fault, Wavy(4, 4))))
    factor = 2
    with gradproof.watch() as watcher:
        fit(Net(body=Wavy(4, 4)))
    is_listed = any("the backward of Sine" in note for note in watcher.report.unobserved)
    assert [f.rule for f in watcher.report.findings] == ([] if is_listed else ["wrong-backward"])


def test_copied_loaded_and_lazy_layers_have_their_names():
    def train(fault):
        file = io.BytesIO()
        torch.save(nn.Linear(4, 4), file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        layers = copy.deepcopy(nn.Linear(4, 4)), loaded, nn.LazyLinear(4), nn.Unflatten(1, (1, 4))
        model = Net(fault, nn.Sequential(*layers))
        return fit(model, model.forward)

    names = {parameter.name for parameter in assert_supported(train).parameters}
    assert {"body.0.weight", "body.1.weight", "body.2.weight", "head.bias"} <= names


def test_an_optimizer_that_calls_its_base_class_steps_once():
    class Derived(torch.optim.SGD):
        def step(self):
            super().step()

    def train(fault):
        model = Net(fault)
        torch.optim.SGD(nn.Linear(1, 1).parameters())  # now the base class fires hooks too
        return fit(model, optimizer=Derived(model.parameters()))

    assert_supported(train)


def test_the_watch_ends_under_the_users_own_modes():
    class Theirs(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with gradproof.watch(steps=1) as watcher:
        with torch.device("cpu"), Theirs() as theirs:
            fit(Net())
            assert not watcher.active and _get_current_function_mode_stack()[1:] == [theirs]
        assert _get_current_function_mode_stack() == []
    assert_clean(watcher.report)


def test_the_watch_ends_from_inside_backward():
    model = Net()
    optimizer = torch.optim.SGD([model.head.bias])
    model.head.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with gradproof.watch(steps=1) as watcher:
        model(torch.ones(4)).backward()
        assert not watcher.active and _get_current_function_mode_stack() == []


def test_the_default_device_can_change_while_watching():
    def train(fault):
        torch.set_default_device("cpu")
        try:
            return fit(Net(fault))
        finally:
            torch.set_default_device(None)
            vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or 2.9's `get_default_device` would raise

    assert_supported(train)
    assert _get_current_function_mode_stack() == []


def test_a_tensor_subclass_sees_the_same_calls():
    def train(fault):
        calls = []

        class Counted(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                calls.append(1)
                return super().__torch_function__(func, types, args, kwargs)

        model = Net(fault)
        fit(model, lambda x: model(x.as_subclass(Counted)))
        return len(calls), model.state_dict()

    assert_supported(train)


def test_fx_and_the_flop_counter_record_the_same():
    from torch.utils.flop_counter import FlopCounterMode

    def train():
        traced = torch.fx.symbolic_trace(Net())
        with FlopCounterMode(display=False) as counter:
            fit(traced)
        return list(traced.code.encode()), counter.get_total_flops()

    report = assert_invisible(train)
    assert_clean(report)
    assert report.steps == STEPS
