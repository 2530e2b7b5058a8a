# The trainer. Build it from the repository root: docker build -f trainer_image/Dockerfile .
# BASE_IMAGE brings Python 3.12, torch and triton, and for GPUs Transformer Engine; none of them is replaced.
# hack/images/torch-cpu.Dockerfile makes a base for the CPU.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.06-py3

# A stage apart, so that only a change of dependencies installs them again.
FROM ${BASE_IMAGE} AS requirements
WORKDIR /src
COPY pyproject.toml constraints.txt hack/images/requirements.py ./
RUN python requirements.py /requirements trainer

FROM ${BASE_IMAGE}
COPY --from=requirements /requirements /opt/kubetron
# The imports fail the build on a base that cannot train, or that lacks the text of the examples.
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore \
        --requirement /opt/kubetron/requirements.txt --constraint /opt/kubetron/constraints.txt \
    && python -c "import pydoc_data.topics, torch, triton"
# torch looks up the user's name, and it and Hugging Face keep caches in the home folder.
RUN echo "trainer:x:65532:65532::/home/trainer:/bin/bash" >>/etc/passwd \
    && echo "trainer:x:65532:" >>/etc/group \
    && install --directory --owner 65532 --group 65532 /home/trainer
ENV HOME=/home/trainer PYTHONUNBUFFERED=1
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "kubetron_trainer.launcher"]

COPY . /opt/kubetron/source
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore --no-deps /opt/kubetron/source
USER 65532:65532
