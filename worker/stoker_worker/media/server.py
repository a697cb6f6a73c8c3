"""A decoder process: `python -m stoker_worker.media.server FD`. It never imports torch."""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from stoker_worker.media.decode import decode, measure, probe, survey
from stoker_worker.media.location import open_location
from stoker_worker.media.request import Unusable
from stoker_worker.media.source_file import SourceFile

_BEAT_SECONDS = 0.25
_QUESTIONS = {"probe": probe, "survey": survey, "measure": measure}


class Server:
    """Answers each task with any number of beats and clips, then a result or an error."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._beaten = 0.0

    def serve(self) -> None:
        self._connection.send(("result", None))
        while True:
            task, location, argument = self._connection.recv()
            try:
                with SourceFile(open_location(location, self._beat), self._beat) as file:
                    answer = ("result", self._perform(task, file, argument))
            except Exception as error:  # whatever a file provokes costs that file alone
                answer = ("error", _explain(error))
            self._connection.send(answer)

    def _perform(self, task: str, file: SourceFile, argument: Any) -> Any:
        if task == "hash":
            return file.digest_of(argument)
        if task in _QUESTIONS:
            return _QUESTIONS[task](file, argument)
        for cut, pixels in decode(file, argument):
            with pixels:
                pixels.flush()
                self._connection.send(("clip", cut))
                send_handle(self._connection, pixels.fileno(), os.getppid())
            self._connection.recv()  # the worker has room for more
        return file.digest()

    def _beat(self) -> None:
        if (now := time.monotonic()) - self._beaten > _BEAT_SECONDS:
            self._beaten = now
            self._connection.send(("beat", None))


def _explain(error: Exception) -> Unusable:
    if isinstance(error, Unusable):
        return error
    return Unusable(f"cannot be read: {str(error) or type(error).__name__}")


def _die_with_the_worker() -> None:
    os.read(0, 1)  # the worker holds the other end, and writes nothing
    os._exit(0)


def main() -> None:
    # A signal to the whole group is for the worker, which must not take it for a bad file.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_the_worker, daemon=True).start()
    try:
        Server(Connection(int(sys.argv[1]))).serve()
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()
