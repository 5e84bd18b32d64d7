# Owner(s): ["module: compiled autograd"]

import contextlib
import io
import os
import threading
from unittest import mock

from compiled_autograd_utils import leaf

import torch
from torch._dynamo.backward.engine import progress
from torch._inductor.test_case import run_tests, TestCase


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.was_written = lambda: is_terminal, threading.Event()

    def write(self, text):
        self.was_written.set()
        return super().write(text)


class TestProgress(TestCase):
    def output(self, is_terminal=True, shown_after=0.0, wait=0.2, error=None):
        """The compile lasts until something is written, or for `wait` seconds."""
        stream = Stream(is_terminal)

        def backend(gm, inputs):
            stream.was_written.wait(wait)
            if error is not None:
                raise error
            return gm

        with (
            mock.patch.multiple(
                progress, _SHOWN_AFTER_SECONDS=shown_after, _UPDATE_SECONDS=0.01
            ),
            contextlib.redirect_stderr(stream),
            contextlib.suppress(KeyboardInterrupt),
            torch.compiler.compiled_autograd(torch.compile(backend=backend)),
        ):
            leaf("cpu", 1, 2).sin().sum().backward()
        self.assertFalse(any("progress" in t.name for t in threading.enumerate()))
        return stream.getvalue()

    def test_line_is_shown_and_cleared(self):
        for error in (None, KeyboardInterrupt()):
            *_, shown, blanks, rest = self.output(wait=60, error=error).split("\r")
            self.assertRegex(
                shown, r"^Compiling the backward at .*progress.py:\d+: \d+ s$"
            )
            self.assertEqual((blanks, rest), (" " * len(shown), ""))

    def test_short_compile_shows_nothing(self):
        self.assertEqual(self.output(shown_after=600), "")

    def test_pipe_gets_nothing(self):
        self.assertEqual(self.output(is_terminal=False), "")

    def test_other_ranks_show_nothing(self):
        with mock.patch.dict(os.environ, RANK="1"):
            self.assertEqual(self.output(), "")

    def test_turned_off(self):
        with torch.compiler.config.patch(compiled_autograd_progress=False):
            self.assertEqual(self.output(), "")


if __name__ == "__main__":
    run_tests()
