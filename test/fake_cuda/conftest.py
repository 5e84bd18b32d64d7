"""
Tests of the CUDA path that need no GPU. Run them with `make test-fake-cuda`.

They change their process for good, so pytest does not collect them with the others.
"""

import os
import sys

import pytest


os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before torch looks for a driver


def pytest_collection_modifyitems():
    import torch

    if sys.platform != "linux" or not torch.backends.cuda.is_built():
        pytest.exit("These tests need Linux, and a CUDA build of torch.")
