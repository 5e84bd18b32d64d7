# Owner(s): ["module: compiled autograd"]


from compiled_autograd_utils import (
    CompiledAutogradTestCase,
    leaf,
    OpRecorder,
    reentrant,
)

import torch
from torch._dynamo.utils import counters
from torch._inductor.test_case import run_tests
from torch.autograd import Variable
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestReentrantBlocks(CompiledAutogradTestCase):
    def ops_of(self, job):
        recorder = OpRecorder()
        self.assertSameAsEager(job, recorder.backend, fullgraph=True)
        return recorder.ops

    def test_block_is_compiled_once(self, device):
        def job(context):
            weights = [leaf(device, i, 2) for i in range(6)]
            y = x = leaf(device, 1, 2)
            for weight in weights:
                y = reentrant(lambda t, weight=weight: (t * weight).tanh(), y)
            with context:
                y.square().sum().backward()
            return x.grad, [weight.grad for weight in weights]

        self.assertEqual(self.ops_of(job)["aten.tanh_backward.default"], 1)
        self.assertEqual(counters["compiled_autograd"]["captures"], 2)

    @parametrize("depth", [2, 30])
    def test_nested(self, device, depth):
        def nest(x, level):
            return reentrant(nest, x, level - 1).sigmoid() if level else x.tanh()

        def job(context):
            x = leaf(device, 1, 2)
            with context:
                nest(x, depth).sum().backward()
            return x.grad.log()

        self.assertGreater(self.ops_of(job)["aten.sigmoid_backward.default"], 0)
        self.assertGreater(counters["compiled_autograd"]["captures"], 1)

    def test_callbacks_run_when_their_backward_ends(self, device):
        def job(context):
            x, log = leaf(device, 1, 2), []

            def watch(tensor, name):
                def hook(grad):
                    log.append(name)
                    engine = Variable._execution_engine
                    engine.queue_callback(lambda: log.append(f"after {name}"))

                if tensor.requires_grad:
                    tensor.register_hook(hook)
                return tensor

            y = reentrant(lambda t: watch(t * 2, "inner").tanh(), watch(x * 3, "last"))
            with context:
                watch(y, "first").sum().backward()
            return x.grad, log

        self.assertEqual(self.ops_of(job)["aten.tanh_backward.default"], 1)

    def test_error_in_a_block_leaves_nothing_behind(self, device):
        def fail(grad):
            raise ValueError("from the hook")

        def block(x):
            y = x.sin()
            if y.requires_grad:
                y.register_hook(torch.compiler.disable(fail))
            return y

        def job(context):
            x = leaf(device, 1, 2)
            with context:
                with self.assertRaisesRegex(ValueError, "from the hook"):
                    reentrant(block, x).sum().backward()
                reentrant(torch.tanh, x).sum().backward()
            return x.grad

        self.assertEqual(self.ops_of(job)["aten.tanh_backward.default"], 1)

    def test_graph_is_kept_or_freed(self, device):
        def job(context):
            x = leaf(device, 1, 2)
            loss = reentrant(torch.tanh, x).sum()
            with context:
                loss.backward(retain_graph=True)
                loss.backward()
                with self.assertRaisesRegex(RuntimeError, "a second time"):
                    loss.backward()
            return x.grad

        self.assertEqual(self.ops_of(job)["aten.tanh_backward.default"], 1)


instantiate_device_type_tests(TestReentrantBlocks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
