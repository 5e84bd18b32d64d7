# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import CompiledAutogradTestCase, leaf

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests


class TestEagerOrder(CompiledAutogradTestCase):
    def test_hooks_of_parallel_branches(self, device):
        def job(context):
            x, calls = leaf(device, 1, 2), []
            branches = [x * (i + 2) for i in range(4)]
            for i, branch in enumerate(branches):
                branch.register_hook(lambda grad, i=i: calls.append(i))
            with context:
                torch.stack([branches[i] for i in (2, 0, 3, 1)]).sum().backward()
            return calls, x.grad

        self.assertSameAsEager(job, fullgraph=True)

    def test_pin_autograd_grad_of_some_leaves(self, device):
        def job(context):
            leaves, calls = [leaf(device, i, 2) for i in range(3)], []
            branches = [x.sin() for x in leaves]
            for i, branch in enumerate(branches):
                branch.register_hook(lambda grad, i=i: calls.append(i))
            with context:
                grads = torch.autograd.grad(
                    torch.stack(branches[::-1]).sum(), leaves[1:]
                )
            return calls, grads

        self.assertSameAsEager(job, fullgraph=True)

    def test_terms_are_summed_in_the_same_order(self, device):
        def job(context):
            x = leaf(device, 1)
            small, large, opposite = x * 1, x * 1e30, x * -1e30
            with context:
                torch.cat([opposite, large, small]).sum().backward()
            return x.grad

        self.assertSameAsEager(job, fullgraph=True)

    def test_hooks_of_leaves_after_a_compiled_forward(self, device):
        def job(context):
            weights, calls = [leaf(device, i, 2) for i in range(3)], []
            for i, weight in enumerate(weights):
                weight.register_hook(lambda grad, i=i: calls.append(i))
            forward = torch.compile(
                lambda a, b, c: (a.sin() * b).cos() * c, backend="aot_eager"
            )
            with context:
                forward(*weights).sum().backward()
            return calls, [weight.grad for weight in weights]

        self.assertSameAsEager(job, fullgraph=True)

    def test_pin_hook_updates_a_weight_that_a_compiled_forward_saved(self, device):
        def sgd(weight):
            weight.detach().sub_(weight.grad)

        def job(context):
            weight, x = leaf(device, 1, 2), leaf(device, 3, 4)
            weight.register_post_accumulate_grad_hook(sgd)
            forward = torch.compile(lambda w, x: (w * x).sin(), backend="aot_eager")
            with context:
                forward(weight, x).sum().backward()
            return weight, x.grad

        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        hoisting = torch._dynamo.compiled_autograd._enable(compiler)
        self.assertEqual(job(hoisting), job(torch.enable_grad()))
        self.assertEqual(counters["compiled_autograd"]["captures"], 1)


instantiate_device_type_tests(TestEagerOrder, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
