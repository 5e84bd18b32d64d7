"""Runs tests of Triton kernels on a GPU, or else on the CPU with a stand-in launch."""

import contextlib
import re
from unittest import mock

import torch
from torch.utils._triton import has_triton_package


if has_triton_package():
    import triton
    import triton.language as tl


def scaling_kernel(factor):
    """The kernels have one name, and differ only in their source."""

    @triton.jit
    def scale(x, out):
        tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) * 1)

    scale._unsafe_update_src(scale.src.replace("* 1", f"* {factor}"))
    return scale


def _launch_of(source):
    factor = int(re.search(r"\)\) \* (\d+)", source)[1])
    return lambda x, out, *args, **kwargs: out.copy_(x * factor)


@contextlib.contextmanager
def launches_on(device):
    """Everything but the launch is real, the code that Inductor generates too."""
    if device != "cpu":
        yield
        return
    from triton.backends.compiler import GPUTarget

    def run(kernel, *args, **kwargs):
        _launch_of(kernel.src)(*args, **kwargs)

    def load(self, name, source, *args, **kwargs):
        return mock.Mock(run=_launch_of(source))

    driver = mock.MagicMock()
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    inductor = "torch._inductor"
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch("torch.utils._triton.has_triton", return_value=True),
        mock.patch(f"{inductor}.async_compile.AsyncCompile.triton", load),
        mock.patch(
            f"{inductor}.runtime.triton_helpers.get_backend_options_for_target",
            return_value=set(),
            create=True,
        ),
        mock.patch.object(
            torch._dynamo.device_interface.CpuInterface, "raise_if_triton_unavailable"
        ),
        torch._inductor.config.patch(compile_threads=1),
    ):
        yield
