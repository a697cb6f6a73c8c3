"""Running programs."""

import shlex
import subprocess


class CommandError(Exception):
    def __init__(self, result):
        super().__init__(
            f"{shlex.join(result.args)} exited with {result.returncode}:\n"
            f"{result.stdout[-4000:]}{result.stderr[-4000:]}"
        )
        self.stderr = result.stderr


def run(*command, stdin="", timeout=600, **options):
    """The standard output of a command that must succeed."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words, input=stdin, capture_output=True, text=True, timeout=timeout, **options
    )
    if result.returncode:
        raise CommandError(result)
    return result.stdout


def succeeds(*command):
    try:
        run(*command)
    except CommandError:
        return False
    return True
