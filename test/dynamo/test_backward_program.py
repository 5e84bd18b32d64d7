# Owner(s): ["module: compiled autograd"]

import operator
import random

import torch
from torch._dynamo.backward import program
from torch._dynamo.backward.repeats import longest_repeat, Repeat
from torch._dynamo.external_utils import call_hook, finish_accumulate_grad
from torch._dynamo.test_case import run_tests, TestCase


def chain(text):
    """
    One node for each letter, which uses the one before it: a formula (f), a hook (h),
    a store to .grad (s), or a hook that follows a store (p).
    """
    graph = torch.fx.Graph()
    inputs, hooks = graph.placeholder("inputs"), graph.placeholder("hooks")
    last = first = graph.call_function(operator.getitem, (inputs, 0))
    for letter in text:
        if letter == "f":
            last = graph.call_function(torch.neg, (last,))
            last.meta["origin"] = ()
        elif letter == "s":
            graph.call_function(finish_accumulate_grad, (first, last))
        else:
            hook = graph.call_function(operator.getitem, (hooks, 0))
            kind = "post_acc_grad_hook" if letter == "p" else "tensor_pre_hook"
            node = graph.call_function(call_hook, (hook, last), {"hook_type": kind})
            last = last if letter == "p" else node
    graph.output([last])
    return program.computations(graph)


class TestSplit(TestCase):
    def layout(self, text, steps=(), checkpoints=(), cuts=()):
        """A segment is shown in (), a recomputation in [], and a step bare."""
        nodes = chain(text)
        letters = dict(zip(nodes, text))
        parts = program.split(
            nodes,
            {nodes[i] for i in steps},
            {nodes[i]: frame for i, frame in dict(checkpoints).items()},
            {nodes[i] for i in cuts},
        )
        shown = {"SEGMENT": "({})", "STEP": "{}", "RECOMPUTATION": "[{}]"}
        return " ".join(
            shown[part.kind.name].format("".join(map(letters.get, part.nodes)))
            for part in parts
        )

    def test_stores_wait_for_the_end_of_their_segment(self):
        self.assertEqual(self.layout("fsfsf"), "(fff) s s")
        self.assertEqual(self.layout("fsfsf", cuts=[2]), "(f) s (ff) s")

    def test_a_step_sees_every_earlier_store(self):
        self.assertEqual(self.layout("fshf", steps=[2]), "(f) s h (f)")

    def test_hooks_keep_their_order(self):
        self.assertEqual(self.layout("fspf"), "(ff) s p")
        self.assertEqual(self.layout("fspfhf"), "(ff) s p (hf)")

    def test_a_checkpoint_is_unpacked_at_once(self):
        frames = {0: "a", 2: "a", 4: "b"}
        self.assertEqual(self.layout("hfhfhf", checkpoints=frames), "[hh] (ff) [h] (f)")

    def test_parts_name_what_crosses_a_cut(self):
        nodes = chain("ffff")
        first, second = program.split(nodes, (), {}, {nodes[2]})
        self.assertTrue(first.results == second.args == [nodes[1]])
        self.assertTrue(second.results == [nodes[3]])


class TestRepeats(TestCase):
    def test_none(self):
        for text in ("", "a", "abcdefg", "abcab"):
            self.assertIsNone(longest_repeat(text))

    def test_between_a_head_and_a_tail(self):
        self.assertEqual(longest_repeat("xy" + "abc" * 4 + "z"), Repeat(2, 14, 3))

    def test_block_wins_over_its_own_repeats(self):
        block = "ab" * 20 + "cd" * 10 + "e"
        self.assertEqual(longest_repeat(block * 5).period, len(block))

    def test_random_blocks(self):
        for seed in range(50):
            rng = random.Random(seed)
            block = rng.choices(range(12), k=rng.randint(20, 200))
            times = rng.randint(2, 40)
            found = longest_repeat([-1, *block * times, -2])
            self.assertEqual((found.period, found.times), (len(block), times))


if __name__ == "__main__":
    run_tests()
