# Owner(s): ["module: compiled autograd"]

import tempfile
import unittest

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, nonreentrant

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize
from torch.utils.cpp_extension import is_ninja_available, load_inline


SOURCE = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

using namespace torch::autograd;

// Zeroes the .grad of `leaf` in a final callback.
struct ZeroAtTheEnd : Function<ZeroAtTheEnd> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x, at::Tensor leaf) {
    ctx->save_for_backward({leaf});
    return x.clone();
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    auto leaf = ctx->get_saved_variables()[0];
    Engine::get_default_engine().queue_callback([leaf] { leaf.grad().zero_(); });
    return {grads[0], at::Tensor()};
  }
};

TORCH_LIBRARY(graph_task_test, m) {
  m.def("zero_at_the_end", [](at::Tensor x, at::Tensor leaf) {
    return ZeroAtTheEnd::apply(x, leaf);
  });
}
"""


class TestGraphTask(FallbackTestCase):
    @unittest.skipUnless(is_ninja_available(), "needs ninja")
    @parametrize("has_hook", [False, True])
    def test_callback_of_a_cpp_function(self, device, has_hook):
        if not hasattr(torch.ops.graph_task_test, "zero_at_the_end"):
            options = {"is_python_module": False, "no_implicit_headers": True}
            # Not in the user's cache, where another torch may have left its lock file.
            with tempfile.TemporaryDirectory() as build:
                load_inline("graph_task_test", SOURCE, build_directory=build, **options)

        def job(context):
            x, w = leaf(device, 1, 2), leaf(device, 3, 4)
            y = nonreentrant(torch.mul, x, w)
            if has_hook:
                y.register_hook(lambda grad: grad * 2)
            with context:
                torch.ops.graph_task_test.zero_at_the_end(y, w).sum().backward()
            return x.grad, w.grad

        if has_hook:
            self.assertFallsBack(job, "ZeroAtTheEnd.*final callbacks")
        else:
            self.assertSameAsEager(job)

    def test_pin_hooks_see_the_real_task(self, device):
        def job(context):
            x, seen = leaf(device, 1, 2), []
            a, b = x.sin(), x.cos()
            a.retain_grad()  # a C++ hook
            torch.autograd.graph.register_multi_grad_hook((a, b), seen.append)
            with context:
                (a * b).sum().backward()
            return seen

        self.assertSameAsEager(job)


instantiate_device_type_tests(TestGraphTask, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
