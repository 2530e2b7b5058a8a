# A base for the trainer image on machines with no GPU: Python 3.12, torch for the CPU, and triton.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# Given as an argument so that other edits of constraints.txt do not rebuild this image.
ARG TRITON
COPY hack/installers.txt hack/conda/install.py hack/conda/torch-cpu.txt /tmp/setup/
# megatron-core imports triton even on a CPU, but never calls its NVIDIA tools.
# Bytecode is compiled here because a container cannot save it, and would compile torch at each start.
RUN python -m pip install --quiet --no-cache-dir --root-user-action ignore --target /tmp/setup \
        --constraint /tmp/setup/installers.txt py-rattler \
    && python /tmp/setup/install.py /tmp/setup/torch-cpu.txt /opt/torch \
    && /opt/torch/bin/python -m pip install --quiet --no-cache-dir --root-user-action ignore --no-compile "${TRITON}" \
    && site=/opt/torch/lib/python3.12/site-packages \
    && rm -rf /tmp/setup /root/.cache /opt/torch/include /opt/torch/share/doc /opt/torch/share/man \
        "$site/torch/include" "$site/torch/test" \
        "$site/triton/backends/nvidia/bin" "$site/triton/backends/nvidia/include" "$site/triton/backends/nvidia/lib" \
    && /opt/torch/bin/python -m compileall -q -f -j0 --invalidation-mode unchecked-hash -x '/tests?/|/testing/_internal/' \
        /opt/torch/lib/python3.12
ENV PATH=/opt/torch/bin:${PATH}
