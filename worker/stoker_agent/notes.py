"""Takes rank 0's notes to the pod's log in full, and to the report as far as they fit."""

import logging

from stoker_agent.secrets import redact
from stoker_api.protocol import fit_notes

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 3000


class Notes:
    def __init__(self) -> None:
        self.reported: tuple[str, ...] = ()
        self._given: dict[str, str] = {}
        self._logged: dict[str, str] = {}

    def update(self, given: dict[str, str]) -> None:
        if given == self._given:
            return
        self._given = given
        texts = [" ".join(redact(text).split()) for text in given.values() if text.strip()]
        self.reported = fit_notes(texts, lambda some: sum(map(len, some)) <= _MOST_CHARACTERS)
        # A note that holds a count may change all the time, so changes wait for the attempt's end.
        for topic in given:
            if topic not in self._logged:
                self._log(topic)

    def log_changes(self) -> None:
        for topic, text in self._given.items():
            if text != self._logged[topic]:
                self._log(topic)

    def _log(self, topic: str) -> None:
        self._logged[topic] = self._given[topic]
        if self._given[topic].strip():
            log.info("Note: %s", self._given[topic])
