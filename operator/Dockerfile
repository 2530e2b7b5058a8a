# The operator. Build it from the repository root: docker build -f operator/Dockerfile .
ARG BASE_IMAGE=python:3.12-slim

# A stage apart, so that only a change of dependencies installs them again.
FROM ${BASE_IMAGE} AS requirements
WORKDIR /src
COPY pyproject.toml constraints.txt hack/images/requirements.py ./
RUN python requirements.py /requirements

FROM ${BASE_IMAGE}
COPY --from=requirements /requirements /opt/kubetron
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore \
    --requirement /opt/kubetron/requirements.txt --constraint /opt/kubetron/constraints.txt
ENV PYTHONUNBUFFERED=1
EXPOSE 8080
ENTRYPOINT ["python", "-m", "kubetron.controller"]

COPY . /opt/kubetron/source
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore --no-deps /opt/kubetron/source
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
