"""The clouds whose buckets Stoker reads and writes, each set up by its standard variables."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from obstore.store import AzureStore, GCSStore, S3Store

from stoker_worker.storage.base import BUCKET_VARIABLES
from stoker_worker.storage.s3_keys import every_key

Client = S3Store | GCSStore | AzureStore


@dataclass(frozen=True)
class Cloud:
    client_class: type[Client]
    variables: str  # how the names of its variables start
    # Lists the keys that obstore refuses as well. Without it, such a key fails the listing.
    every_key: Callable[[str, str], list[str]] | None = None
    # Azure may answer a copy before it has made it, and shows an empty target meanwhile.
    copies_in_background: bool = False

    def client(self, bucket: str) -> Client:
        settings = tuple(item for item in os.environ.items() if item[0].startswith(self.variables))
        return _client(self, bucket, settings)


CLOUDS = {
    "s3": Cloud(S3Store, BUCKET_VARIABLES["s3"], every_key=every_key),
    "gs": Cloud(GCSStore, BUCKET_VARIABLES["gs"]),
    "az": Cloud(AzureStore, BUCKET_VARIABLES["az"], copies_in_background=True),
}


@cache
def _client(cloud: Cloud, bucket: str, settings: tuple[tuple[str, str], ...]) -> Client:
    """One connection pool for each bucket. The client reads `settings` from the environment."""
    plain_http = any(
        ("ENDPOINT" in name or name.endswith("BASE_URL")) and value.startswith("http://")
        for name, value in settings
    )
    return cloud.client_class(
        bucket,
        client_options={"allow_http": plain_http, "timeout": timedelta(minutes=5)},
        retry_config={"max_retries": 10, "retry_timeout": timedelta(minutes=2)},
    )
