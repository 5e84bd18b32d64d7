# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import (
    CompiledAutogradTestCase,
    leaf,
    nonreentrant,
    reentrant,
)

import torch
from torch._inductor.test_case import run_tests
from torch.autograd import Variable
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize, subtest


def queue_from_cpp(callback):
    torch._C._ImperativeEngine.queue_callback(Variable._execution_engine, callback)


WRAPPERS = [
    subtest(lambda fn, x: fn(x), name="plain"),
    subtest(reentrant, name="reentrant"),
    subtest(nonreentrant, name="nonreentrant"),
]


class TestGraphTask(CompiledAutogradTestCase):
    @parametrize("wrap", WRAPPERS)
    def test_callbacks_run_in_order(self, device, wrap):
        def job(context):
            x, log = leaf(device, 1, 2), []

            @torch.compiler.disable
            def hook(grad):
                queue_from_cpp(lambda: log.append(("first", x.grad.clone())))
                Variable._execution_engine.queue_callback(lambda: log.append("second"))
                queue_from_cpp(lambda: log.append("third"))

            for _ in range(3):
                y = wrap(torch.sin, x)
                y.register_hook(hook)
                with context:
                    y.sum().backward()
            return log

        self.assertSameAsEager(job)

    def test_after_a_hook_that_was_traced(self, device):
        def job(context):
            log = []
            queue = torch.compiler.disable(
                lambda grad: queue_from_cpp(lambda: log.append(1))
            )
            for hook in (torch.neg, torch.neg, queue):
                y = leaf(device, 1, 2).sin()
                y.register_hook(hook)
                with context:
                    y.sum().backward()
            return log

        self.assertSameAsEager(job)

    @parametrize("way", ["all", "inputs", "grad"])
    def test_task_answers_as_the_real_one(self, device, way):
        def job(context):
            a, b, log = leaf(device, 1), leaf(device, 2), []
            used, other, unused = a.sin(), b.sin(), a.cos()
            loss = (used * other).sum()

            @torch.compiler.disable
            def hook(grad):
                nodes = used.grad_fn, other.grad_fn, unused.grad_fn
                log.extend(map(torch._C._will_engine_execute_node, nodes))
                log.append(torch.autograd._is_checkpoint_valid())
                log.append(torch._C._autograd._get_current_graph_task_keep_graph())
                queue_from_cpp(lambda: log.append("done"))

            used.register_hook(hook)
            with context:
                if way == "grad":
                    return torch.autograd.grad(loss, a, retain_graph=True), log
                loss.backward(inputs=[a] if way == "inputs" else None)
            return a.grad, b.grad, log

        self.assertSameAsEager(job)

    def test_pin_checkpoint_in_a_nested_backward(self, device):
        @torch.compiler.disable
        def hook(grad):
            x = leaf(device, 1)
            with torch.enable_grad():
                reentrant(torch.sin, x).backward()
                with self.assertRaisesRegex(RuntimeError, "use_reentrant=True"):
                    torch.autograd.grad(reentrant(torch.sin, x), x)
                reentrant(torch.sin, x).backward()
            return grad * x.grad

        def job(context):
            x = leaf(device, 1, 2)
            x.register_hook(hook)
            with context:
                x.sin().sum().backward()
            return x.grad

        self.assertSameAsEager(job)


instantiate_device_type_tests(TestGraphTask, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
