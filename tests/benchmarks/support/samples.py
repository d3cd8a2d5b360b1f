"""A benchmark's measurements, by name."""

import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median


class Samples(defaultdict):
    def __init__(self):
        super().__init__(list)

    @contextmanager
    def timing(self, name):
        started = time.perf_counter()
        yield
        self[name].append(time.perf_counter() - started)

    def median(self, name):
        return median(self[name])

    def ratio(self, name, baseline):
        return self.median(name) / self.median(baseline)
