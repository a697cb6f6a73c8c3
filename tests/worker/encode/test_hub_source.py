from stoker_worker.dataset.descriptor import read_descriptor
from stoker_worker.storage import open_store
from support.encoding import assert_photos_encoded, encode, job_spec, png, read_rows
from support.hub_dataset import DATASET


def test_a_job_reads_one_commit_and_the_next_job_only_what_changed(
    pixart, pixart_vae, dataset_hub, tmp_path
):
    files = {f"train/{n:03}.png": png(n) for n in range(3)}
    files |= {f"train/{n:03}.txt": f"photo {n}".encode() for n in range(3)}
    first, output = dataset_hub.push(files), str(tmp_path / "output")
    spec = job_spec(pixart, f"{DATASET}/train", output)
    assert encode(spec, job_uid="first") == {"written": 3}

    dataset_hub.push(files | {"train/001.txt": b"corrected"})
    dataset_hub.sent = 0
    encode(spec, job_uid="first", attempt=2)
    assert dataset_hub.sent == 0
    assert_photos_encoded(output, ["000.png", "001.png", "002.png"], pixart_vae)
    assert read_descriptor(open_store(output)).source == f"{DATASET}@{first}/train"

    assert encode(spec, job_uid="second") == {"written": 1, "reused": 2}
    assert read_rows(output)["001.png"]["caption"] == "corrected"
