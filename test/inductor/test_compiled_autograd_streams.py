# Owner(s): ["module: compiled autograd"]

from typing import NamedTuple
from unittest import mock

from compiled_autograd_fallback_utils import FallbackTestCase
from compiled_autograd_utils import leaf, NoGradient

import torch
from torch._inductor.test_case import run_tests
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import parametrize


class CpuStream(NamedTuple):
    name: str
    device: torch.device = torch.device("cpu")


class CpuStreams:
    """The CPU has no streams. These tell the log of a switch, as torch.cuda does."""

    def __init__(self):
        self.current = CpuStream("default")

    def Stream(self):
        return CpuStream("side")

    def current_stream(self, device=None):
        return self.current

    def set_stream(self, stream):
        torch.autograd._stream_log.note_switch(stream.device, self.current_stream)
        self.current = stream


class TestStreams(FallbackTestCase):
    def setUp(self):
        super().setUp()
        # Or a later test's new threads, which count from zero, would run eagerly.
        log = mock.patch.dict(torch.autograd._stream_log._spans, clear=True)
        log.start()
        self.addCleanup(log.stop)

    def training(self, device, branch, backward):
        """Says for a branch of the forward, and for the backward, if it is on a side stream."""
        streams = CpuStreams() if device == "cpu" else torch.cuda
        main, side = streams.current_stream(), streams.Stream()
        self.addCleanup(streams.set_stream, main)

        def switch(to_side):
            stream = side if to_side else main
            if device != "cpu":
                stream.wait_stream(streams.current_stream())
            streams.set_stream(stream)

        def job(context):
            switch(branch)
            x = leaf(device, 1, 2)
            y = x.sin()
            switch(not branch)  # for work with no nodes, such as a copy
            switch(backward)
            with context:
                y.cos().sum().backward()
            switch(False)
            return x.grad

        return job

    @parametrize("branch", [False, True])
    def test_forward_on_another_stream(self, device, branch):
        self.assertFallsBack(
            self.training(device, branch, not branch), "another stream"
        )

    @parametrize("side", [False, True])
    def test_all_on_one_stream(self, device, side):
        self.assertSameAsEager(self.training(device, side, side))

    def test_set_stream_is_logged(self, device):
        stream = torch.Stream(device=device)
        for module, binding in (
            (torch.cuda, "_cuda_setStream"),
            (torch.accelerator, "_accelerator_setStream"),
        ):
            with (
                mock.patch.object(torch._C, binding, create=True),
                mock.patch.object(torch.autograd._stream_log, "note_switch") as note,
            ):
                module.set_stream(stream)
            note.assert_called_once_with(stream.device, module.current_stream)

    def test_with_statement_is_logged(self, device):
        calls = mock.MagicMock()
        for module in (torch.cuda, torch.xpu):
            calls.reset_mock()
            with (
                mock.patch.object(module.streams, "super", calls.base, create=True),
                mock.patch.object(
                    torch.autograd._stream_log, "note_switch", calls.note
                ),
            ):
                module.Stream.__enter__(stream := mock.Mock())
                module.Stream.__exit__(stream, None, None, None)
            names = [name for name, _, _ in calls.mock_calls if name != "base"]
            expected = ["note", "base().__enter__", "note", "base().__exit__"]
            self.assertEqual(names, expected)
            calls.note.assert_called_with(stream.device, module.current_stream)

    @parametrize("layers", [2, 600])
    def test_side_stream_with_no_nodes(self, device, layers):
        streams = CpuStreams() if device == "cpu" else torch.cuda
        main, side = streams.current_stream(), streams.Stream()

        def gather():  # as FSDP2 does for quantized weights
            streams.set_stream(side)
            with torch.no_grad():
                NoGradient.apply(leaf(device, 1))
            streams.set_stream(main)

        def job(context):
            for _ in range(layers):
                gather()
            x = leaf(device, 1, 2)
            y = x.sin()
            gather()
            with context:
                y.cos().sum().backward()
            return x.grad

        self.assertSameAsEager(job)
        self.assertLessEqual(len(torch.autograd._stream_log.on_other_streams()), 512)


instantiate_device_type_tests(TestStreams, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
