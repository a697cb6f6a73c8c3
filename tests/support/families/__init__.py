"""Each family's tiny models and stock pipelines, one file a family, found by being here."""

from stoker_worker.runtime.discovery import classes_in

CASES = {kind: case() for kind, case in sorted(classes_in(__name__, "kind").items())}
