"""
Differentiates the backward of a compiled graph, to any order.

Note [Higher derivatives of a compiled graph]
AOTAutograd's backward graph cannot be differentiated. Its saved tensors have no history, and
its ops no longer say where the user had no_grad() or a backward function of their own.

Dynamo's graph still says that. So under create_graph=True, CompiledFunction.backward does not
run the backward graph. It calls a function that runs Dynamo's graph again on the forward's
inputs, and returns autograd.grad(create_graph=True) of that. This function is compiled in its
turn, by the same backend, and so is a CompiledFunction that can be differentiated again.

    calls.py       what each forward records, which is weak references to its inputs
    replay.py      runs Dynamo's graph again, without its mutations and effects
    derivative.py  compiles and calls the function above
    linearity.py   raises if a backward function that is not linear would run in parts
    refusal.py     where that cannot be done, raises once the result is differentiated
"""
