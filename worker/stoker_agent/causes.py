"""Says why a process ended."""

import errno
import os
import re
import signal
import time
from typing import Any

from stoker_agent.lines import LastWords
from stoker_agent.pod import is_local
from stoker_agent.secrets import redact
from stoker_api.protocol import MEMORY_CURE, BadInput, ExitCode, Failure, Outcome

_LONGEST_MESSAGE_BYTES = 1200  # the kubelet keeps 4096 of a termination message
_BROKEN_PEER = re.compile(
    r"DistNetworkError|DistStoreError|gloo.transport|ncclRemoteError|remote process exited"
    r"|Connection closed by (remote )?peer|Watchdog caught collective|communicator was aborted"
)
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink)|\bXid\b|fallen off the bus|GPU is lost|CUDA unknown error"
    r"|devices? (is/are|is|are) busy or unavailable"
)


def failure(reason: str, message: str, rank: int, when: float | None = None) -> Failure:
    text = " ".join(redact(message).split()).encode(errors="replace")
    if len(text) > _LONGEST_MESSAGE_BYTES:
        text = text[:_LONGEST_MESSAGE_BYTES] + b"..."
    hardware = bool(_HARDWARE.search(message))
    return Failure(reason, text.decode(errors="ignore"), rank, when or time.time(), hardware)


def explain_exit(
    rank: int, code: int, reported: dict[str, Any] | None, words: LastWords, out_of_memory: bool
) -> tuple[Outcome, Failure]:
    """`reported` is what a built-in worker said of its own failure."""
    if reported and code in (ExitCode.BAD_INPUT, ExitCode.INTERRUPTED):
        cause = failure(reported["reason"], reported["message"], rank, reported["time"])
        return Outcome.BAD_INPUT if code == ExitCode.BAD_INPUT else Outcome.RETRY, cause
    if out_of_memory and not reported:
        cure = "Free some memory, or run fewer processes" if is_local() else MEMORY_CURE
        message = f"OOMKilled: it ran out of memory. {cure}"
        return Outcome.CRASHED, failure("OOMKilled", message, rank)
    if code == 2 and "can't open file" in words.last_line:
        cure = (
            "run it from the folder that holds the script"
            if is_local()
            else "put the script on the first volume"
        )
        message = f"{words.last_line}. Correct custom.command, or {cure}."
        return Outcome.BAD_INPUT, failure("ScriptNotFound", message, rank)
    message = reported["message"] if reported else _last_error(code, words)
    outcome = Outcome.BROKEN_PEER if _BROKEN_PEER.search(message) else Outcome.CRASHED
    return outcome, failure("Crashed", message, rank, reported["time"] if reported else None)


def cannot_run(program: str, error: OSError) -> BadInput | None:
    """None if the fault is the machine's, and may pass."""
    if error.errno in (errno.EACCES, errno.ENOEXEC):
        cure = "Put its interpreter first in custom.command, such as python or sh"
    elif error.errno in (errno.ENOENT, errno.ENOTDIR):
        supply = "install this program" if is_local() else "use a workers.image that has it"
        cure = f"Correct custom.command, or {supply}"
    else:
        return None
    message = f"Cannot run {program!r} from {os.getcwd()}: {error.strerror}. {cure}."
    return BadInput("CommandNotFound", message)


def _last_error(code: int, words: LastWords) -> str:
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    # Under a launcher, several ranks share the stream: prefer the one that failed by itself.
    own = [line for line in words.exceptions if not _BROKEN_PEER.search(line)]
    last = (own or words.exceptions or [words.last_line])[-1]
    return f"{last} (exit code {code})" if last else f"exit code {code}"
