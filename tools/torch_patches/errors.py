"""How a command fails: one line that says what to do, and no traceback."""

import errno
import sys
from collections.abc import Callable


class Refusal(Exception):
    """The command cannot go on. The message names the cause and the next step."""


_ADVICE = {
    errno.ENOSPC: "free some space and run this again",
    errno.EDQUOT: "free some space and run this again",
    errno.EFBIG: "raise the limit on file sizes and run this again",
    errno.EACCES: "run this as a user who can write there, or in a virtual environment",
    errno.EPERM: "run this as a user who can write there, or in a virtual environment",
    errno.EROFS: "run this where it is writable, or in a virtual environment",
}


def reported(command: Callable[[], int | None]) -> int:
    """Runs a command and returns the process's exit status."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        return 130
    except Refusal as error:
        message = str(error)
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0)
        message = f"{error}: {advice}" if advice else str(error)
    print("torch-patches:", *message.splitlines(), file=sys.stderr)
    return 1
