# Owner(s): ["module: inductor"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


@torch.library.custom_op("input_reuse::bump_", mutates_args=["t"])
def bump_(t: torch.Tensor) -> None:
    t.add_(1)


def copy_between_writes(state, other):
    bump_(state)
    between = state.clone()
    state.neg_()
    return between


def copy_after_the_last_write(state, other):
    bump_(state)
    return state * 1


def copy_into_another_input(state, other):
    bump_(state)
    other.copy_(state)
    state.neg_()
    return other * 2


def scatter_that_is_written_back(state, other):
    bump_(state)
    result = torch.diagonal_scatter(state, other[0])
    state.copy_(result)
    return result


PROGRAMS = {
    fn.__name__: fn
    for fn in (
        copy_between_writes,
        copy_after_the_last_write,
        scatter_that_is_written_back,
    )
}


class TestInputReuse(TestCase):
    def check(self, device, program, v2):
        def run(fn):
            state, other = torch.ones(3, 3, device=device), torch.eye(3, device=device)
            return fn(state, other).add_(100), state, other

        compiled = torch.compile(program, fullgraph=True)
        with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
            self.assertEqual(run(compiled), run(program))

    @parametrize("name", PROGRAMS)
    @parametrize("v2", [False, True])
    def test_result_is_a_tensor_of_its_own(self, device, name, v2):
        self.check(device, PROGRAMS[name], v2)

    @parametrize("v2", [False, True])
    def test_pin_copy_into_another_input(self, device, v2):
        self.check(device, copy_into_another_input, v2)

    def test_saved_value_outlives_the_next_write(self, device):
        def fn(x, state):
            bump_(state)
            return x * state.clone()

        def run(fn):
            x = torch.ones(3, device=device, requires_grad=True)
            state = torch.zeros(3, device=device)
            return torch.autograd.grad((fn(x, state) + fn(x, state)).sum(), x)

        self.assertEqual(run(torch.compile(fn, fullgraph=True)), run(fn))

    def test_pin_a_cache_is_updated_in_place_and_returned(self, device):
        def fn(cache, index, value):
            cache.index_put_((index,), value)
            return cache[:2]

        cache, value = (
            torch.zeros(64, 4, device=device),
            torch.ones(1, 4, device=device),
        )
        index = torch.tensor([1], device=device)
        result, (code,) = run_and_get_code(torch.compile(fn), cache, index, value)
        self.assertEqual(result.data_ptr(), cache.data_ptr())
        self.assertEqual(result[1], value[0])
        self.assertNotRegex(code, r"= empty_strided")


instantiate_device_type_tests(TestInputReuse, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
