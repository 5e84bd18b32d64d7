"""Why a backward, or a part of it, is not compiled."""

import dataclasses
import enum
import re


class Kind(enum.Enum):
    """The value is the text, which is formatted with the fields of a Reason."""

    ERROR = "{subject}: {detail}"

    OWN_BACKWARD = "its forward is compiled whole, and has a compiled backward already"

    # Why a node is a step.
    GRAPH_BREAK = "it has a graph break. {detail}"
    RECOMPILES = "it keeps being compiled again"
    EMULATED = "it uses {subject}, which Dynamo only emulates"
    SIDE_EFFECT = "it changes a Python object"
    HANDLER = "it could catch the error of a kernel"
    SYMBOLIC_SIZES = "its formula does not support sizes that vary"
    NO_META_KERNEL = "it calls {subject}, which has no meta kernel"
    NOT_INLINED = "it is the backward of a compiled forward, and {subject}"

    # Why a backward falls back.
    THREAD = "another thread is in a backward (or was, when this process was forked)"
    STREAM = "its forward may have run on another stream"
    TRANSFORM = "it is inside a torch.func transform"
    CREATE_GRAPH = "it has create_graph=True{subject}"
    ANOMALY_MODE = "anomaly detection is on"
    DISPATCH_MODE = "it is inside the dispatch mode {subject}"
    FORWARD_AD = "it is inside a level of forward-mode AD"
    BATCHED = "its gradients are batched, as with vectorize=True"
    LAYOUT = "Dynamo cannot take a {subject} tensor"
    BUDGET_SPENT = (
        "earlier graphs kept changing, so this one has to recur before it is captured "
        "({subject})"
    )
    OVER_BUDGET = (
        "its graph keeps changing, so a new one has to recur before it is captured "
        "({subject}). This time, {detail}"
    )
    MISMATCH = (
        "check=True found that the compiled code for {subject} gives other results"
    )
    TOTAL_LIMIT = "too many backwards have been captured ({subject})"
    CPP_BESIDE_PYTHON = (
        "it has both a Python hook or backward function and the C++ function "
        "{subject}, whose final callbacks would be lost"
    )
    MIXED_PRECISION = "a DDP with mixed_precision is in use"
    CHANGES_HOOKS = "{subject} adds or removes hooks while the backward runs"
    CURRENT_NODE = "{subject} asks for the current autograd node"
    DEVICE = "it has a user's code, and tensors on {subject}, not the current device"
    CUDA_GRAPHS = "its forward ran in a CUDA graph, and has its own for the backward"


@dataclasses.dataclass(frozen=True)
class Reason:
    kind: Kind
    subject: str = ""
    # What may differ each time that the same reason comes up, such as sizes.
    detail: str = dataclasses.field(default="", compare=False)

    @classmethod
    def of_error(cls, error: BaseException, place: str = "") -> "Reason":
        # Drop the C++ stack trace, and advice on how to debug or disable the compiler.
        tail = r"\n\n|\n *Hint:|Exception raised from|You can turn off"
        text = " ".join(re.split(tail, str(error))[0].split())
        # Drop the arguments of a failed fake op, which would bury its error message.
        text = re.sub(
            r"Explanation: Dynamo failed to run FX node.*?\): got", "and got", text
        )
        name = type(error).__name__
        return cls(Kind.ERROR, f"in {place}, {name}" if place else name, text)

    def __str__(self) -> str:
        return self.kind.value.format(subject=self.subject, detail=self.detail)
