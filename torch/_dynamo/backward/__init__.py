"""
The Python side of compiled autograd, around the capture in compiled_autograd.py.

A backward goes through these modules, in this order:

    context, scope    whether it is compiled, and with which compiler
    dispatch          hands it to the C++ engine, which looks it up or captures it
    history           limits how often a cache miss leads to a new capture
    fallback          says why it runs eagerly instead
    order             puts a new capture in the order of the eager engine
    reentrant         waits for the engine to return, if it has a reentrant checkpoint
    graph_task        runs it inside an eager backward, if C++ code needs one
    dtypes            adds the casts that this call needs
    sizes             which dynamic sizes are equal, so that each is passed once
    captured          decides whether it runs as one graph, or is split
    cuts, repeats     where to cut it
    program           splits it into compiled segments and eager steps
    segments          one graph for all segments with the same code
    executor          runs them
    tracing           finds the nodes of a segment that Dynamo cannot trace
    loops             whether it needs capture_scalar_outputs
    reducers          which gradients DDP is waiting for
    ddp_steps         notifies DDP's reducer of each gradient
    untraced          calls the user's code in a step

No module here imports compiled_autograd.py while it is being imported.
"""
