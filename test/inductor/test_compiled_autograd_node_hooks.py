# Owner(s): ["module: compiled autograd"]

from compiled_autograd_utils import EnableTestCase, leaf

from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class TestNodeHooks(EnableTestCase):
    def test_hooks_get_tuples(self, device):
        def job(context):
            x = leaf(device, 1, 2)
            y = x.sin()
            y.grad_fn.register_prehook(lambda outs: (outs[0] * 2,) + outs[1:])
            y.grad_fn.register_hook(lambda ins, outs: (ins[0] * 3,) + ins[1:])
            with context:
                y.sum().backward()
            return x.grad

        self.assertSameAsEager(job, fullgraph=True)

    @parametrize("register", ["register_prehook", "register_hook"])
    def test_pin_hook_drops_a_term_of_a_sum(self, device, register):
        def job(context):
            x = leaf(device, 1, 2)
            terms = [x.sin(), x.cos(), x.exp()]
            getattr(terms[1].grad_fn, register)(lambda *grads: (None,))
            with context:
                sum(terms).sum().backward()
            return x.grad

        self.assertSameAsEager(job, fullgraph=True)


instantiate_device_type_tests(TestNodeHooks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
