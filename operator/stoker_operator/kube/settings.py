"""The operator's settings, each from the variable STOKER_<NAME>."""

import os
import socket
from collections.abc import Mapping

from pydantic import BaseModel, Field, Json, field_validator

from stoker_api.base import FreeForm, Model


class WorkerDefaults(Model):
    """What every job's pods get, unless the job says otherwise."""

    env: list[FreeForm] = Field([])
    pod_template: FreeForm = Field({})
    image_pull_secrets: list[FreeForm] = Field([])
    image_pull_policy: str | None = None


class Settings(BaseModel):
    worker_image: str
    agent_image: str | None = None  # lends the agent to users' images
    namespaces: list[str] = []  # none means all
    worker_defaults: Json[WorkerDefaults] = WorkerDefaults()
    network_policy: bool = False
    lease_name: str = "stoker"
    lease_namespace: str | None = None  # without one there is no election
    pod_name: str = f"{socket.gethostname()}-{os.getpid()}"
    port: int = 8080
    log_level: str = "INFO"

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> "Settings":
        given = {name: variables.get(f"STOKER_{name.upper()}") for name in cls.model_fields}
        return cls.model_validate({name: value for name, value in given.items() if value})

    @field_validator("namespaces", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value
