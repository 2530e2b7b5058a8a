# The trainer. Build it from the repository root: docker build -f trainer_image/Dockerfile .
# BASE_IMAGE brings Python 3.12, torch and triton, and for GPUs Transformer Engine; none of them is replaced.
# hack/images/torch-cpu.Dockerfile makes a base for the CPU. Nothing here is particular to x86-64 or arm64.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.07-py3

# A stage apart, so that only a change of dependencies installs them again.
FROM ${BASE_IMAGE} AS requirements
WORKDIR /src
COPY pyproject.toml constraints.txt hack/images/requirements.py ./
RUN python requirements.py /requirements trainer retro

# The next two are optional: `--target` builds one on NVIDIA's base, and the result is given as BASE_IMAGE.

# NCCL's plugin for AWS's EFA. The base has libfabric, but names a plugin that cannot drive those adapters.
FROM ${BASE_IMAGE} AS efa
ARG OFI_NCCL_VERSION=v1.17.3
WORKDIR /tmp/plugin
# The base's date decides the versions of these tools.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends autoconf automake libhwloc-dev libtool \
    && git clone --quiet --depth 1 --branch "${OFI_NCCL_VERSION}" https://github.com/aws/aws-ofi-nccl . \
    && ./autogen.sh \
    && ./configure --prefix /opt/amazon/ofi-nccl --enable-platform-aws --disable-tests \
        --with-cuda=/usr/local/cuda --with-libfabric=/opt/amazon/efa \
    && make --jobs "$(nproc)" install \
    && test -e /opt/amazon/ofi-nccl/lib/libnccl-net.so \
    && find /tmp/plugin /var/lib/apt/lists -mindepth 1 -delete
ENV NCCL_NET_PLUGIN=/opt/amazon/ofi-nccl/lib/libnccl-net.so FI_PROVIDER=efa

# For model.moe.dispatcher: flex. This commit is on the branch that has the HybridEP backend too.
FROM ${BASE_IMAGE} AS deepep
ARG DEEPEP_COMMIT=34152ae28f80bcc3ee38d7a12cb2ad87cfd4ea72
ARG NVSHMEM_VERSION=3.6.5
ARG DEEPEP_ARCHITECTURES="9.0 10.0"
WORKDIR /tmp/deepep
# It links to unversioned names of two libraries, wants RDMA's files under one root, and predates CUDA 13's
# place for CCCL's headers.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libnvidia-ml-dev \
    && python -m pip install --quiet --no-cache-dir --root-user-action ignore "nvidia-nvshmem-cu13==${NVSHMEM_VERSION}" \
    && nvshmem=$(python -c "import nvidia.nvshmem as package; print(package.__path__[0])") \
    && libraries=/usr/lib/$(gcc -print-multiarch) \
    && ln -sf libnvshmem_host.so.3 "$nvshmem/lib/libnvshmem_host.so" \
    && ln -sf libmlx5.so.1 "$libraries/libmlx5.so" \
    && mkdir /opt/rdma && ln -s /usr/include /opt/rdma/include && ln -s "$libraries" /opt/rdma/lib \
    && git init --quiet && git fetch --quiet --depth 1 https://github.com/deepseek-ai/DeepEP "${DEEPEP_COMMIT}" \
    && git checkout --quiet FETCH_HEAD \
    && CPATH=/usr/local/cuda/include/cccl TORCH_CUDA_ARCH_LIST="${DEEPEP_ARCHITECTURES}" \
        HYBRID_EP_MULTINODE=1 RDMA_CORE_HOME=/opt/rdma \
        python -m pip install --quiet --no-cache-dir --root-user-action ignore --no-build-isolation --no-deps . \
    && apt-get purge --yes --autoremove libnvidia-ml-dev \
    && find /tmp/deepep /var/lib/apt/lists -mindepth 1 -delete
ENV RDMA_CORE_HOME=/opt/rdma

FROM ${BASE_IMAGE}
COPY --from=requirements /requirements /opt/kubetron
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore \
        --requirement /opt/kubetron/requirements.txt --constraint /opt/kubetron/constraints.txt
# torch looks up the user's name, and it and Hugging Face keep caches in the home folder. Both work for any
# user, since OpenShift assigns its own.
RUN echo "trainer:x:65532:65532::/home/trainer:/bin/bash" >>/etc/passwd \
    && echo "trainer:x:65532:" >>/etc/group \
    && install --directory --owner 65532 --group 65532 --mode 1777 /home/trainer
ENV HOME=/home/trainer USER=trainer PYTHONUNBUFFERED=1
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "kubetron_trainer.launcher"]

COPY . /opt/kubetron/source
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore --no-deps /opt/kubetron/source
USER 65532:65532

# The release that hack/te/requirements.txt tests, or `any`. A build has no driver, so CUDA's stubs stand in.
ARG TRANSFORMER_ENGINE=2.17
RUN stubs=$(mktemp --directory) \
    && for name in libcuda libnvidia-ml; do ln -s "/usr/local/cuda/lib64/stubs/$name.so" "$stubs/$name.so.1"; done \
    && LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$stubs \
        python /opt/kubetron/source/hack/images/check_trainer.py "${TRANSFORMER_ENGINE}" \
    && rm -r "$stubs"
