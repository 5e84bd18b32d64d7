"""
Makes this process see an H100 that holds only fake tensors, and has no driver.

The autograd engine with its device thread, the capture, Dynamo and AOTAutograd all run
on those tensors as they would on real ones.
"""

import contextlib
import ctypes
import importlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._subclasses import FakeTensorMode


MODE = FakeTensorMode(allow_non_fake_inputs=True)

H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    gcnArchName="",
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    warp_size=32,
    multi_processor_count=132,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=2**16,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)


def tensor(*size, dtype=torch.float32, device="cuda:0", grad=True):
    with MODE:
        return torch.empty(size, dtype=dtype, device=device, requires_grad=grad)


def _without_primary_context():
    """
    The engine asks the CUDA hooks if a device has a primary context, which needs a driver.
    Gives them a copy of their vtable in which isAvailable() answers, with false.
    """
    is_available, has_primary_context = 3, 4  # after two destructors and isBuilt()
    header, methods = 2, 96  # the offset and the type info come before the methods
    word = ctypes.sizeof(ctypes.c_void_p)
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    get_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.c_void_p
    pointer = ctypes.c_void_p.from_address(get_hooks())
    table = (ctypes.c_void_p * (header + methods))()
    ctypes.memmove(table, pointer.value - header * word, ctypes.sizeof(table))
    table[header + has_primary_context] = table[header + is_available]
    pointer.value = ctypes.addressof(table) + header * word
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ reads it until the exit


class Generator(torch.Generator):
    """A generator of the CPU that passes for one of the GPU."""

    device = torch.device("cuda:0")

    def clone_state(self):
        return Generator()


def _install():
    import triton
    from triton.backends.compiler import GPUTarget

    with MODE:  # which installs a device guard for CUDA
        _without_primary_context()
    driver = mock.MagicMock()
    driver.get_current_target.return_value = GPUTarget("cuda", 90, H100.warp_size)
    triton.runtime.driver.set_active(driver)

    def answer(owner, name, value):
        if isinstance(owner, str):
            owner = importlib.import_module(owner)
        setattr(owner, name, mock.Mock(return_value=value))

    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        answer(owner, "get_device_properties", H100)
    for owner in (torch.cuda, CudaInterface):
        answer(owner, "is_bf16_supported", True)
    for owner in ("torch.utils._triton", "torch._inductor.scheduler"):
        answer(owner, "has_triton", True)
    answer(torch.cuda, "get_device_capability", (H100.major, H100.minor))
    answer(torch.cuda, "get_rng_state", torch.zeros(16, dtype=torch.uint8))
    answer(torch.cuda, "_get_generator", Generator())
    answer(torch._C, "_accelerator_getDefaultGenerator", Generator())
    torch.cuda.default_generators = (Generator(),)
    answer(torch.cuda, "set_device", None)
    answer(torch.cuda, "_DeviceGuard", contextlib.nullcontext())
    answer(CudaInterface, "raise_if_triton_unavailable", None)
    answer("torch._inductor.runtime.triton_helpers", "set_driver_to_gpu", None)


_install()
