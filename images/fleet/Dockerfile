# The operator, the agent and the gateway. From the repository's root:
#   docker build -f images/fleet/Dockerfile .
# BASE needs Python 3.11 or newer, with venv.
ARG BASE=python:3.11-slim-bookworm

# The lists are extracted apart, so that other edits to pyproject.toml reinstall nothing.
FROM $BASE AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; \
config = tomllib.load(open("/pyproject.toml", "rb")); \
print(*config["build-system"]["requires"], sep="\n", file=open("/build.txt", "w")); \
print(*config["project"]["dependencies"], sep="\n", file=open("/run.txt", "w"))'

# This environment has the shipped one's path, so the installed scripts name the right interpreter.
FROM $BASE AS project
COPY --from=requirements /build.txt /
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install -qq --no-cache-dir -r /build.txt
COPY . /source
RUN /opt/venv/bin/pip install -qq --no-index --no-deps --no-build-isolation --root /project /source

FROM $BASE
# Pods cannot write .pyc files, and the default base ships none for the standard library.
RUN python3 -m compileall -qq -x '/(site-packages|tests?)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && useradd --uid 65532 --key UID_MAX=65532 --key GID_MAX=65532 --no-log-init --home-dir /tmp fleet
COPY --from=requirements /run.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install -qq --no-cache-dir -r /opt/requirements.txt
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
USER 65532
CMD ["python", "-m", "rollout_fleet.controller"]
COPY --from=project /project/opt/venv /opt/venv
