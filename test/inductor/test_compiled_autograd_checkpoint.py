# Owner(s): ["module: inductor"]

import copy
import functools
import weakref

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


def save_matmuls(ctx, op, *args, **kwargs):
    keep = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


KINDS = {
    "nonreentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=functools.partial(
            create_selective_checkpoint_contexts, save_matmuls
        ),
    ),
}
BOTH = ["nonreentrant", "reentrant"]


@torch.library.custom_op("test_ca_checkpoint::tally_", mutates_args=["total"])
def tally_(total: torch.Tensor, grad: torch.Tensor) -> None:
    total.mul_(2).add_(grad.sum())


class Tally(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        tally_(ctx.total, grad)
        return grad, None


class SavedTally(Tally):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        tally_(*ctx.saved_tensors, grad)
        return grad, None


class Ignore(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ignored):
        return x + ignored

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Net(nn.Module):
    def __init__(self, kind, depth=2, width=4):
        super().__init__()
        self.wrap = KINDS[kind]
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Dropout(0.5), nn.Tanh())
            for _ in range(depth)
        )
        self.log = []

    def block(self, index, x):
        self.log.append(index)
        return self.blocks[index](x) + x

    def forward(self, x):
        x = self.first(x)
        for index in range(len(self.blocks)):
            x = self.wrap(self.block, index, x)
        return x


class TestCheckpoint(TestCase):
    def compiled(self, backend="aot_eager", fullgraph=True):
        return torch.compiler.compiled_autograd(
            torch.compile(backend=backend, fullgraph=fullgraph)
        )

    def compare(
        self, device, model, step, backend="aot_eager", fullgraph=True, lengths=(3, 3)
    ):
        """Runs step(model, x), and the backward of its result, both ways."""

        def run(context):
            net, results = copy.deepcopy(model).to(device), []
            torch.manual_seed(0)
            for length in lengths:
                loss = step(net, torch.randn(length, 4, device=device))
                with context:
                    loss.float().square().sum().backward()
                results.append(copy.deepcopy([p.grad for p in net.parameters()]))
            return results, net.state_dict(), net.log, torch.rand(2, device=device)

        expected = run(torch.compiler.compiled_autograd(enabled=False))
        self.assertEqual(run(self.compiled(backend, fullgraph)), expected)
        self.assertGreater(counters["compiled_autograd"]["captures"], 0)

    @parametrize("kind", KINDS)
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_equals_eager(self, device, kind, backend):
        # The log shows that each block is recomputed once, and in eager's order.
        self.compare(device, Net(kind), Net.forward, backend)
        self.assertEqual(counters["graph_break"], {})

    @parametrize("kind", BOTH)
    def test_autocast(self, device, kind):
        def step(net, x):
            with torch.autocast(device.partition(":")[0], torch.bfloat16):
                return net(x)

        self.compare(device, Net(kind), step)

    @parametrize("outer", BOTH)
    @parametrize("inner", BOTH)
    def test_nested(self, device, outer, inner):
        self.compare(device, Net(inner), lambda net, x: KINDS[outer](net, net.first(x)))

    @parametrize("kind", BOTH)
    def test_inside_other_saved_tensor_hooks(self, device, kind):
        def step(net, x):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: t.detach().clone(), lambda t: t
            ):
                return net(x).sin()

        self.compare(device, Net(kind), step)

    @parametrize("kind", BOTH)
    def test_weight_used_inside_and_outside(self, device, kind):
        def step(net, x):
            return net.first(net.wrap(net.first, net.first(x)))

        self.compare(device, Net(kind), step)

    @parametrize("kind", BOTH)
    @parametrize("backend", ["aot_eager", "inductor"])
    def test_mutating_ops_inside_and_outside(self, device, kind, backend):
        model = Net(kind)
        model.register_buffer("shared", torch.ones(1))
        model.register_buffer("saved", torch.ones(1))

        def step(net, x):
            def block(x):
                return SavedTally.apply(Tally.apply(x, net.shared).sin(), net.saved)

            x = Tally.apply(net.first(x), net.shared)
            return Tally.apply(net.wrap(block, x).cos(), net.shared)

        self.compare(device, model, step, backend)

    @parametrize("kind", BOTH)
    def test_hooks_run_in_order(self, device, kind):
        def step(net, x):
            def sgd(p):
                with torch.no_grad():
                    p -= p.grad / 10

            if not net.log:
                for p in net.parameters():
                    p.register_post_accumulate_grad_hook(sgd)
            x = net.first(x)
            x.register_hook(lambda g: net.log.append(g))
            y = net.wrap(net.block, 0, x.sin()).cos()
            y.register_hook(lambda g: g.t().contiguous().t() * 2)
            y.grad_fn.register_prehook(lambda gs: net.log.append("before"))
            y.grad_fn.register_hook(lambda ins, outs: (ins[0] + outs[0],))
            return y

        self.compare(device, Net(kind), step, "inductor")

    @parametrize("kind", BOTH)
    def test_none_gradient_stays_none(self, device, kind):
        def step(net, x):
            x, unused = net.first(x), net.blocks[1](x)
            return net.wrap(lambda x, unused: Ignore.apply(x.sin(), unused), x, unused)

        self.compare(device, Net(kind), step)

    def test_saved_weights_and_views_are_not_overwritten(self, device):
        def step(net, x):
            def block(x):
                rows = x.flatten()[1:5]
                return (
                    (x[:1] * net.first.weight[:1]).exp()
                    * rows.expand(2, 4)
                    * net.first.bias
                )

            return net.wrap(block, net.first(x))

        self.compare(device, Net("nonreentrant"), step, "inductor")

    def test_retained_graph_and_autograd_grad(self, device):
        x = torch.randn(3, device=device, requires_grad=True)
        y = KINDS["nonreentrant"](lambda x: x.sin().exp(), x * 2).sum()
        expected = torch.autograd.grad(y, x, retain_graph=True)
        with self.compiled():
            self.assertEqual(torch.autograd.grad(y, x, retain_graph=True), expected)
            self.assertEqual(torch.autograd.grad(y, x), expected)

    @parametrize("kind", BOTH)
    def test_error_in_a_recomputation(self, device, kind):
        calls = []

        def block(x):
            calls.append(None)
            if len(calls) > 1:
                raise KeyError("the block's own")
            return x.sin()

        y = KINDS[kind](block, torch.ones(3, device=device, requires_grad=True) * 2)
        with self.compiled(), self.assertRaisesRegex(KeyError, "the block's own"):
            y.sum().backward()

    @parametrize("kind", BOTH)
    def test_each_block_is_freed_before_the_next(self, device, kind):
        net = Net(kind, depth=4).to(device)
        storages, alive = [], []

        def block(layers, x):
            alive.append(sum(ref() is not None for ref in storages))
            y = layers(x)
            storages.extend(weakref.ref(t.untyped_storage()) for t in (x, y))
            return y * y

        def most_alive(context):
            x = net.first(torch.randn(3, 4, device=device))
            for layers in net.blocks:
                x = net.wrap(block, layers, x)
            loss = x.sum()
            del x
            storages.clear()
            alive.clear()
            with context:
                loss.backward()
            return max(alive)

        eager = most_alive(torch.compiler.compiled_autograd(enabled=False))
        most_alive(self.compiled("inductor"))  # the compile holds on to its inputs
        net.zero_grad()
        self.assertLessEqual(most_alive(self.compiled("inductor")), eager + 1)

    def test_pin_compiled_block_that_mutates(self, device):
        model = Net("nonreentrant")
        model.register_buffer("saved", torch.ones(1))

        @torch.compile(backend="aot_eager", fullgraph=True)
        def block(x, total):
            return SavedTally.apply(x.sin(), total)

        self.compare(
            device,
            model,
            lambda net, x: net.wrap(block, net.first(x), net.saved),
            fullgraph=False,
        )


instantiate_device_type_tests(TestCheckpoint, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
