"""Lists a bucket's keys as they are spelled, including those that obstore refuses."""

import os


def every_key(bucket: str, prefix: str) -> list[str]:
    """In order. pyarrow's client gives no ETags, so it cannot stand in for obstore's listing."""
    from pyarrow import fs

    client = fs.S3FileSystem(
        endpoint_override=_setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        region=_setting("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1",
        anonymous=(_setting("AWS_SKIP_SIGNATURE") or "").lower() in ("true", "1"),
        request_timeout=300,
    )
    found = client.get_file_info(fs.FileSelector(f"{bucket}/{prefix}".rstrip("/"), recursive=True))
    return sorted(each.path.removeprefix(f"{bucket}/") for each in found if each.is_file)


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
