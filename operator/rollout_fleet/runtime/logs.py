"""Logs as one JSON object a line, each with the fleet, replica and version that it is about."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from rollout_fleet.runtime.redaction import hide_secrets, secret_variables

Fields = Mapping[str, object]

_FIELDS = ("namespace", "fleet", "replica", "version")
"""What a line can be about. A value comes from the call's `extra`, else its task, else the process."""

_task_fields: ContextVar[Callable[[], Fields]] = ContextVar("log_fields", default=dict)


def describe_task(fields: Callable[[], Fields]) -> None:
    """Adds what `fields` then returns to each later line of this task, and of the tasks that it starts."""
    _task_fields.set(fields)


@contextmanager
def describing(**fields: object) -> Iterator[None]:
    """Adds `fields` to each line that is logged inside the block."""
    outer = _task_fields.get()
    token = _task_fields.set(lambda: {**outer(), **fields})
    try:
        yield
    finally:
        _task_fields.reset(token)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with no secret in it."""

    def __init__(self, component: str, fields: Fields, environment: Mapping[str, str]) -> None:
        super().__init__()
        self._component = component
        self._fields = fields
        self._secrets = secret_variables(environment)

    def format(self, record: logging.LogRecord) -> str:
        about = {**self._fields, **_task_fields.get()(), **vars(record)}
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "component": self._component,
            **{name: str(about[name]) for name in _FIELDS if about.get(name)},
            "logger": record.name,
            "message": hide_secrets(record.getMessage(), self._secrets),
        }
        if record.exc_info:
            line["exception"] = hide_secrets(self.formatException(record.exc_info), self._secrets)
        return json.dumps(line)


def configure_logging(component: str, **fields: str) -> None:
    """Sends the process's logs and warnings to stderr as JSON, each with `fields`."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(component, fields, os.environ))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)

    def report_crash(_: object, error: BaseException, __: object) -> None:
        """Writes plain text, since the operator quotes a container's last lines to say why it ended."""
        sys.stderr.write(hide_secrets("".join(traceback.format_exception(error))))

    sys.excepthook = report_crash
