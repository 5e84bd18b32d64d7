# Owner(s): ["module: compiled autograd"]

import operator

import torch
from torch._dynamo.backward.graph.nodes import read_of
from torch._dynamo.backward.plan.split import split
from torch._dynamo.external_utils import call_accumulate_grad, call_hook
from torch._dynamo.test_case import run_tests, TestCase


def chain(text):
    """
    One node for each letter, which uses the one before it: a formula (f), a hook (h),
    or an accumulation into .grad (a).
    """
    graph = torch.fx.Graph()
    inputs, hooks = graph.placeholder("inputs"), graph.placeholder("hooks")
    last = first = graph.call_function(operator.getitem, (inputs, 0))
    for letter in text:
        if letter == "f":
            last = graph.call_function(torch.neg, (last,))
            last.meta["origin"] = ()
        elif letter == "a":
            graph.call_function(call_accumulate_grad, (first, None, last, False))
        else:
            hook = graph.call_function(operator.getitem, (hooks, 0))
            kind = {"hook_type": "tensor_pre_hook"}
            last = graph.call_function(call_hook, (hook, last), kind)
    graph.output([last])
    return [n for n in graph.nodes if n.op == "call_function" and not read_of(n)]


class TestSplit(TestCase):
    def layout(self, text, steps=(), checkpoints=()):
        """A segment is shown in (), a recomputation in [], and a step bare."""
        nodes = chain(text)
        letters = dict(zip(nodes, text))
        parts = split(
            nodes,
            {nodes[i] for i in steps},
            {nodes[i]: frame for i, frame in dict(checkpoints).items()},
        )
        shown = {"SEGMENT": "({})", "STEP": "{}", "RECOMPUTATION": "[{}]"}
        return " ".join(
            shown[part.kind.name].format("".join(map(letters.get, part.nodes)))
            for part in parts
        )

    def test_no_cut_gives_one_segment(self):
        self.assertEqual(self.layout("fahfa"), "(fahfa)")
        self.assertEqual(self.layout("a"), "(a)")

    def test_nodes_keep_their_order(self):
        self.assertEqual(self.layout("fahf", steps=[2]), "(fa) h (f)")

    def test_accumulation_alone_is_not_compiled(self):
        self.assertEqual(self.layout("fhahf", steps=[1, 3]), "(f) h a h (f)")

    def test_a_checkpoint_is_unpacked_at_once(self):
        frames = {0: "a", 2: "a", 4: "b"}
        self.assertEqual(self.layout("hfhfhf", checkpoints=frames), "[hh] (ff) [h] (f)")

    def test_parts_name_what_crosses_a_cut(self):
        nodes = chain("ffff")
        first, step, last = split(nodes, {nodes[2]}, {})
        self.assertTrue(first.results == step.args == [nodes[1]])
        self.assertTrue(last.results == [nodes[3]])


if __name__ == "__main__":
    run_tests()
