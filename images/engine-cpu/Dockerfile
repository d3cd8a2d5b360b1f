# vLLM for x86-64 CPUs with AVX2, built from its source release. From the repository's root:
#   docker build -f images/engine-cpu/Dockerfile .
# BASE is Debian 12 or newer with Python 3.11 or newer.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE

# The compiler stays in the image, because torch.compile calls it while vLLM runs.
RUN headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))') \
    && apt-get update -qq \
    && apt-get install -qq --no-install-recommends g++ $([ -e "$headers/Python.h" ] || echo python3-dev) >/dev/null \
    && apt-get clean && rm -rf /var/lib/apt/lists/*

# A builder that mounts a folder at /var/cache/kernels keeps the compiled kernels between builds.
COPY images/engine-cpu /opt/engine-cpu
RUN python3 -m venv /opt/venv \
    && PIP_NO_CACHE_DIR=1 /opt/engine-cpu/install /opt/venv /var/cache/kernels \
    && python3 -m compileall -qq -x '/(site-packages|tests?)/' \
       "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# HOME and USER let it run under a uid that /etc/passwd does not list.
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin HOME=/tmp USER=vllm VLLM_TARGET_DEVICE=cpu PYTHONUNBUFFERED=1
USER 65532
ENTRYPOINT ["vllm", "serve"]
