"""A pytest plugin that supplies the names 2.8.0's tests use and the base has dropped."""

import unittest

import torch
import torch._dynamo.exc
import torch._dynamo.testing
from torch.testing._internal import inductor_utils, triton_utils


_gpu = torch.cuda.is_available()

for _module, _name, _value in (
    (inductor_utils, "HAS_CUDA", _gpu),
    (triton_utils, "HAS_CUDA", _gpu),
    (triton_utils, "requires_cuda", unittest.skipIf(not _gpu, "needs a GPU")),
    (torch._dynamo.exc, "IncorrectUsage", RuntimeError),
    (torch._dynamo.testing, "requiresPy310", unittest.skipIf(False, "")),
    (torch.export, "export_for_training", torch.export.export),
):
    setattr(_module, _name, _value)
