"""What the descriptor and the report say about a dataset's parts."""

import json
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from stoker_worker.dataset.descriptor import Counts, DataFile, Descriptor, data_key
from stoker_worker.dataset.index import Part, Record, key_of
from stoker_worker.dataset.overview import Overview
from stoker_worker.encode.revision import revised


@dataclass
class Summary:
    parts: list[Part] = field(default_factory=list)  # without their records
    outcomes: Counter[str] = field(default_factory=Counter)
    excluded: list[Record] = field(default_factory=list)
    overview: Overview = field(default_factory=Overview)
    digest: int = 0
    generated_captions: int = 0
    captions_with_lines: int = 0

    def add(self, part: Part) -> None:
        self.parts.append(Part(part.name, part.files, []))
        for record in part.records:
            self.outcomes[record.outcome] += 1
            self.overview.add(record)
            if record.outcome != "encoded":
                self.excluded.append(record)
                continue
            self.generated_captions += record.caption_is_generated
            self.captions_with_lines += record.caption_has_lines
            media = (
                f"{s} {m.key} {m.hash}{revised(m.rows)}" for s, m in sorted(record.streams.items())
            )
            given = [each.key for each in (*record.references, record.mask) if each]
            given += [str(record.repeats)] * (record.repeats > 1)
            self.digest ^= int(key_of(record.id, record.text, *media, *given), 16)  # any order

    def report(self) -> bytes:
        lines = (
            json.dumps(
                {"id": r.id, "file": r.file, "outcome": r.outcome, "reason": r.reason},
                ensure_ascii=False,
            )
            for r in sorted(self.excluded, key=lambda record: record.id)
        )
        return "".join(f"{line}\n" for line in lines).encode()

    def descriptor(self, **facts: Any) -> Descriptor:
        files = [
            DataFile(path=data_key(s, part.name), stream=s, rows=f.rows, size=f.size, hash=f.hash)
            for part in self.parts
            for s, f in part.files.items()
        ]
        return Descriptor(
            complete=bool(files),
            digest=f"{self.digest:032x}",
            samples=Counts(**{name: self.outcomes[name] for name in Counts.model_fields}),
            index=f"index-{secrets.token_hex(8)}.jsonl.gz",
            files=sorted(files, key=lambda file: file.path),
            **facts,
        )
