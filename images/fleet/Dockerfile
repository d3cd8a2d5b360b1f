# The operator, the agent and the gateway. From the repository's root:
#   docker build -f images/fleet/Dockerfile .
# BASE needs Python 3.11 or newer, with venv.
ARG BASE=python:3.11-slim-bookworm

# The lists are extracted apart, so that other edits to pyproject.toml reinstall nothing.
FROM $BASE AS requirements
COPY pyproject.toml /
RUN mkdir /requirements && python3 -c 'import tomllib; \
config = tomllib.load(open("/pyproject.toml", "rb")); \
print(*config["build-system"]["requires"], sep="\n", file=open("/requirements/build.txt", "w")); \
print(*config["project"]["dependencies"], sep="\n", file=open("/requirements/run.txt", "w"))'

# pip and the build backend stay in /opt/build, which is not shipped.
FROM $BASE AS dependencies
COPY --from=requirements /requirements /requirements
RUN python3 -m venv /opt/build && python3 -m venv --without-pip /opt/venv \
    && /opt/build/bin/pip install -qq --no-cache-dir -r /requirements/build.txt \
    && /opt/build/bin/pip --python /opt/venv/bin/python install -qq --no-cache-dir -r /requirements/run.txt

FROM dependencies AS project
COPY . /source
RUN /opt/build/bin/pip wheel -qq --no-index --no-deps --no-build-isolation --wheel-dir /wheel /source \
    && /opt/build/bin/pip --python /opt/venv/bin/python install -qq --no-index --no-deps --root /project /wheel/*

FROM $BASE
# Pods cannot write .pyc files, and the default base ships none for the standard library.
RUN python3 -m compileall -qq -x '/(site-packages|tests?)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && useradd --uid 65532 --no-log-init --no-create-home --home-dir /tmp fleet
COPY --from=dependencies /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
USER 65532
CMD ["python", "-m", "rollout_fleet.controller"]
COPY --from=project /project/opt/venv /opt/venv
