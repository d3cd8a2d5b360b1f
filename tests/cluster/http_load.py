"""Requests over plain HTTP. Unlike the Python client they are never tried again, so each loss shows."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rollout_fleet import WeightVersion
from tests.cluster.tiny_fleet import PROMPT

_PAUSE_SECONDS = 0.5


def post(url, body, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=300
    )


class Completion(NamedTuple):
    finish_reason: str
    tokens: int
    versions: frozenset


class HttpLoad:
    """Two clients that ask a fleet for one completion after another. One of them streams."""

    def __init__(self, url, tokens, key=None):
        self.key = key
        self._url = f"{url}/v1/completions"
        self._tokens = tokens
        self._completions, self._errors = [], []
        self._stop = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor()
        self._clients = [self._pool.submit(self._keep_asking, stream) for stream in (False, True)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def assert_lost_nothing(self):
        assert self._errors == []
        assert {(each.finish_reason, each.tokens) for each in self._completions} == {("length", self._tokens)}

    def versions(self):
        """Returns every version that has sampled a token so far."""
        return {version for each in self._completions for version in each.versions}

    def _keep_asking(self, stream):
        while not self._stop.wait(_PAUSE_SECONDS):
            try:
                self._completions.append(self._complete(stream))
            except urllib.error.HTTPError as error:
                self._errors.append(f"{error}: {error.read()}")
            except OSError as error:
                self._errors.append(repr(error))

    def _complete(self, stream):
        body = {"prompt": PROMPT, "max_tokens": self._tokens, "ignore_eos": True, "stream": stream}
        with post(self._url, body, self.key) as response:
            if stream:
                chunks = [line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {")]
                last = json.loads(chunks[-1])
            else:
                last = json.load(response)
        assert "choices" in last, last
        (choice,) = last["choices"]
        spans = choice["weight_versions"]
        versions = frozenset(WeightVersion(span["epoch"], int(span["version"])) for span in spans)
        return Completion(choice["finish_reason"], spans[-1]["end"], versions)
