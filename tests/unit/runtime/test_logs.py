"""Log lines, and the secrets that never reach one."""

import json
import logging
import re

import pytest

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.runtime.logs import JsonFormatter, describing


def log_line(message, **more):
    environment = {"ROLLOUT_FLEET_TOKEN": "the-fleet-token\n", "AWS_SECRET_ACCESS_KEY": "the+aws/key"}
    formatter = JsonFormatter("agent", {"fleet": "policy", "replica": "policy-0"}, environment)
    return formatter.format(logging.makeLogRecord({"msg": message, "levelname": "INFO", **more}))


def test_a_log_line_is_json_that_says_what_it_is_about():
    with describing(version=WeightVersion(1, 42)):
        (line,) = log_line('two\n"lines"').splitlines()
    expected = {"fleet": "policy", "replica": "policy-0", "version": "1:42", "message": 'two\n"lines"'}

    assert json.loads(line).items() >= expected.items()
    assert "version" not in json.loads(log_line("after the block"))


@pytest.mark.parametrize(
    "text",
    [
        "GET /token/<the-fleet-token>/pause",
        "signed with <the+aws/key>.",
        "{'Authorization': 'Bearer <of-another-fleet>'}",
        "Authorization: Basic <dG9rZW46YW5vdGhlcg==>",
        "https://<user:password>@store.test/a",
        "https://store.test/a?X-Amz-Signature=<abc123>&b=1",
        "https://store.test/a?b=1&sig=<abc%2B>",
    ],
)
def test_no_secret_reaches_a_log(text):
    told, expected = re.sub("[<>]", "", text), re.sub("<.*>", "[hidden]", text)
    line = json.loads(log_line(told, exc_info=(OSError, OSError(told), None)))

    assert (line["message"], line["exception"]) == (expected, f"OSError: {expected}")
