# From the repository's root:
#   docker build -f deploy/Dockerfile -t evictd:0.2.0 .
#   docker build -f deploy/Dockerfile -t evictd-trainer:0.2.0 --target trainer .

FROM python:3.11-slim AS wheel
WORKDIR /src
COPY README.md pyproject.toml ./
COPY coordinator coordinator
COPY core core
COPY proto proto
COPY worker worker
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

# For the examples only: `evictd demo`, and a stand-in for your trainer.
FROM python:3.11-slim AS trainer
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[worker]"
# The kernels serve the builder's type of CPU. On another type, they are compiled at the start and kept under HOME.
RUN python -m evictd_worker.tables.compile
COPY deploy/trainer/train.py /opt/evictd/train.py
# A new volume that is mounted here takes this owner.
RUN install --directory --owner 65532 --group 65532 /var/spill
ENV HOME=/tmp
USER 65532:65532

# The daemon and the operator's commands, without torch.
FROM python:3.11-slim AS daemon
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl \
    && install --directory --owner 65532 --group 65532 /var/lib/evictd
# Puts the default state file in /var/lib/evictd.
ENV XDG_STATE_HOME=/var/lib
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 65532:65532
EXPOSE 7451 9451
ENTRYPOINT ["evictd"]
CMD ["serve"]
