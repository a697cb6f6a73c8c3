# Two targets: `operator` and `worker`. The base needs Python 3.11 or newer with venv.
ARG BASE_IMAGE=python:3.11-slim-bookworm


# Splitting the lists out of pyproject.toml keeps the large layers cached when anything else in it changes.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml constraints.txt /requirements/
WORKDIR /requirements
RUN python -c 'import pathlib, tomllib; \
toml = tomllib.loads(pathlib.Path("pyproject.toml").read_text()); \
lists = {"build": toml["build-system"]["requires"], "operator": toml["dependency-groups"]["operator"], "worker": toml["project"]["dependencies"]}; \
[pathlib.Path(name + ".txt").write_text("\n".join(lines)) for name, lines in lists.items()]'


FROM ${BASE_IMAGE} AS runtime
RUN python -m venv /opt/stoker \
 && echo 'stoker:x:1000:1000::/home/stoker:/bin/sh' >>/etc/passwd \
 && echo 'stoker:x:1000:' >>/etc/group \
 && install -d -o 1000 -g 1000 /home/stoker
ENV PATH=/opt/stoker/bin:$PATH PYTHONUNBUFFERED=1


# Stoker's own code, laid out under /install as it lies in both images.
FROM runtime AS source
ARG PIP_CERT=
ARG PIP_EXTRA_INDEX_URL=
ARG PIP_FIND_LINKS=
ARG PIP_INDEX_URL=
ARG PIP_NO_INDEX=
COPY --from=requirements /requirements/build.txt /requirements/constraints.txt /requirements/
RUN pip install --no-cache-dir -c /requirements/constraints.txt -r /requirements/build.txt
COPY . /source
RUN pip install --no-cache-dir --no-deps --no-build-isolation --root /install /source


FROM runtime AS operator
ARG PIP_CERT=
ARG PIP_EXTRA_INDEX_URL=
ARG PIP_FIND_LINKS=
ARG PIP_INDEX_URL=
ARG PIP_NO_INDEX=
COPY --from=requirements /requirements/operator.txt /requirements/constraints.txt /requirements/
RUN pip install --no-cache-dir -c /requirements/constraints.txt -r /requirements/operator.txt
USER 1000:1000
ENTRYPOINT ["python", "-m", "stoker_operator"]
COPY --from=source /install/opt/stoker /opt/stoker


FROM runtime AS worker
# Triton and torch.compile build small extensions while a job runs, and without libibverbs NCCL
# passes over InfiniBand. Empty installs nothing.
ARG SYSTEM_PACKAGES="gcc g++ libc6-dev libibverbs1 ibverbs-providers"
RUN if [ -n "$SYSTEM_PACKAGES" ]; then \
      apt-get update && apt-get install -y --no-install-recommends $SYSTEM_PACKAGES \
      && rm -rf /var/lib/apt/lists/*; \
    fi
ARG PIP_CERT=
ARG PIP_EXTRA_INDEX_URL=
ARG PIP_FIND_LINKS=
ARG PIP_INDEX_URL=
ARG PIP_NO_INDEX=
COPY --from=requirements /requirements/worker.txt /requirements/constraints.txt /requirements/
# On Linux, pip's default build of torch is the CUDA one and brings the CUDA libraries with it.
RUN pip install --no-cache-dir -c /requirements/constraints.txt -r /requirements/worker.txt
USER 1000:1000
CMD ["stoker", "--help"]
COPY --from=source /install/opt/stoker /opt/stoker
