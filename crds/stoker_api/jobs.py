"""The two kinds of job."""

from typing import ClassVar, Literal

from pydantic import ConfigDict, Field

from stoker_api.base import API_VERSION, Model, Rule
from stoker_api.encode import EncodeJobSpec
from stoker_api.status import EncodeJobStatus, TrainJobStatus
from stoker_api.train import TrainJobSpec

# A pod's name is its host name, of 63 characters at most. This leaves 16 for our suffixes.
MAX_NAME_LENGTH = 47
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


class Metadata(Model):
    """Kubernetes' object metadata, of which only what Stoker reads is named."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=rf"^{_DNS_LABEL}(\.{_DNS_LABEL})*$")
    namespace: str | None = None
    uid: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _JobBase(Model):
    rules = (
        Rule(
            f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
            f"metadata.name is too long for the job's pods: use {MAX_NAME_LENGTH} characters "
            "at most",
        ),
    )
    plural: ClassVar[str]
    short_name: ClassVar[str]

    api_version: str = Field(API_VERSION, pattern=f"^{API_VERSION}$")
    metadata: Metadata


class EncodeJob(_JobBase):
    """Encodes videos or images and their captions to VAE latents and text embeddings."""

    plural = "encodejobs"
    short_name = "encjob"

    kind: Literal["EncodeJob"] = "EncodeJob"
    spec: EncodeJobSpec
    """What to encode, with which models, and where to put it."""
    status: EncodeJobStatus | None = None
    """The state of the job, written by the operator."""


class TrainJob(_JobBase):
    """Trains a seq2seq or diffusion model, or runs your own training script."""

    plural = "trainjobs"
    short_name = "trjob"

    kind: Literal["TrainJob"] = "TrainJob"
    spec: TrainJobSpec
    """What to train, on which data, and where to put it."""
    status: TrainJobStatus | None = None
    """The state of the job, written by the operator."""


Job = EncodeJob | TrainJob
KINDS: dict[str, type[Job]] = {"EncodeJob": EncodeJob, "TrainJob": TrainJob}
