# Owner(s): ["module: fx"]

import pickle
import types

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


@instantiate_parametrized_tests
class TestPickleBoundMethods(TestCase):
    @parametrize("lazy", [False, True])
    def test_overridden_method(self, lazy):
        def refuse(self, mode=True):
            raise NotImplementedError

        module = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2)))
        if lazy:
            module = _LazyGraphModule.from_graphmodule(module)
        module.train = types.MethodType(refuse, module)
        loaded, x = pickle.loads(pickle.dumps(module)), torch.ones(2)
        self.assertEqual(loaded(x), module(x))
        self.assertFalse(loaded.train(False).training)
        with self.assertRaises(NotImplementedError):
            module.train()


if __name__ == "__main__":
    run_tests()
