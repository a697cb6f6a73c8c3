"""One dataset, written in each layout by the standard libraries."""

import csv
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from stoker_worker.storage import open_store


def put(root, files):
    store = open_store(str(root))
    for name, data in files.items():
        store.write(name, data.encode() if isinstance(data, str) else data)


def tar_of(members, kind=tarfile.PAX_FORMAT):
    """Of (name, bytes or text) pairs, or TarInfos for links."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=kind) as tar:
        for member in members.items() if isinstance(members, dict) else members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
                continue
            name, data = member
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def parquet_of(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue().to_pybytes()


def pairs(samples, folder="", suffix=".txt"):
    """`samples` are (name, bytes, caption)."""
    files = {}
    for name, data, caption in samples:
        files |= {folder + name: data, folder + name.rpartition(".")[0] + suffix: caption}
    return files


def in_every_layout(samples, draws):
    """The files of each variant, with the layout that they should be found to have."""

    def media(some, folder):
        return {folder + name: data for name, data, _ in some}

    def as_csv(some):
        text = io.StringIO()
        csv.writer(text).writerows([("file_name", "text"), *((n, c) for n, _, c in some)])
        return text.getvalue()

    def as_jsonl(some):
        return "\n".join(json.dumps({"file_name": n, "caption": c}) for n, _, c in some)

    def parquets(row):
        return {
            f"data/{number}.parquet": parquet_of(
                [row(*sample) for sample in some],
                row_group_size=draws.randint(1, 3),
                compression=draws.choice(["none", "snappy", "zstd"]),
            )
            for number, some in enumerate(halves)
        }

    cut = draws.randrange(1, len(samples))
    first, second = halves = samples[:cut], samples[cut:]
    tars = {}
    for number, some in enumerate(halves):
        members = draws.sample(
            list(pairs(some, draws.choice(["", "./", "a/b/"])).items()), 2 * len(some)
        )
        tars[f"{number}.tar"] = tar_of(
            members, draws.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
        )
    caps = json.dumps([{"path": name, "cap": [caption]} for name, _, caption in samples])
    return [
        ("folder", pairs(samples, suffix=".caption")),
        ("kohya", pairs(first, "10_zwx cup/") | pairs(second, "1_cup/")),
        (
            "imagefolder",
            media(first, "train/")
            | media(second, "test/")
            | {"train/metadata.csv": as_csv(first), "test/metadata.csv": as_csv(second)},
        ),
        ("imagefolder", media(samples, "") | {"metadata.jsonl": as_jsonl(samples)}),
        ("fastvideo", media(samples, "videos/") | {"videos2caption.json": caps}),
        ("webdataset", tars),
        ("parquet", parquets(lambda n, data, c: {"image": {"bytes": data, "path": n}, "text": c})),
        ("parquet", parquets(lambda _, data, c: {"jpg": data, "caption": c})),
    ]
