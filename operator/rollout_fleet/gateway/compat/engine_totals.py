"""Adds up the replicas' `vllm:*` metrics, so that they read as those of one large server."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

_AVERAGED = (b"vllm:kv_cache_usage_perc", b"vllm:engine_sleep_state")
_CACHE_INFO = b"vllm:cache_config_info"
_CACHE_SIZE = re.compile(rb'\b(kv_cache_size_tokens|num_gpu_blocks)="(\d+)"')


@dataclass
class _Family:
    """One metric, with its HELP and TYPE lines."""

    comments: dict[bytes, bytes] = field(default_factory=dict)
    sums: defaultdict[bytes, float] = field(default_factory=lambda: defaultdict(float))
    """The total of each series. A series is named by its line, up to the value."""


class EngineTotals:
    """The sum of several pages of metrics. It matches series as text, which costs a tenth of parsing them."""

    def __init__(self) -> None:
        self._families: defaultdict[bytes, _Family] = defaultdict(_Family)
        self._pages_with: Counter[bytes] = Counter()
        self._cache_sizes: defaultdict[bytes, Counter[bytes]] = defaultdict(Counter)

    def add(self, page: bytes) -> None:
        """Adds one replica's page, in which each family's series follow its comments. Raises ValueError."""
        family, name = None, b""
        for line in page.splitlines():
            if line.startswith((b"# HELP vllm:", b"# TYPE vllm:")):
                _, kind, name, *_ = line.split(b" ", 3)
                family = self._families[name]
                family.comments[kind] = line
            elif family and line.startswith(b"vllm:"):
                series, _, value = line.rpartition(b" ")
                if name == _CACHE_INFO:
                    series = self._add_cache_sizes(series)
                if name.endswith(b"_info"):
                    family.sums[series] = max(family.sums[series], float(value))
                else:
                    family.sums[series] += float(value)
                if name in _AVERAGED:
                    self._pages_with[series] += 1

    def render(self) -> bytes:
        """Returns the totals as one page."""
        lines: list[bytes] = []
        for family in self._families.values():
            lines += family.comments.values()
            for series, total in family.sums.items():
                value = total / self._pages_with.get(series, 1)
                lines.append(b"%b %r" % (self._with_cache_sizes(series), value))
        return b"".join(line + b"\n" for line in lines)

    def _add_cache_sizes(self, series: bytes) -> bytes:
        """Adds up the sizes in a series' labels, and returns the series without them.

        vLLM tells the size of its cache in labels, and TRL sets its concurrency by them.
        """
        sizeless = _CACHE_SIZE.sub(rb'\1="0"', series)
        self._cache_sizes[sizeless].update({name: int(size) for name, size in _CACHE_SIZE.findall(series)})
        return sizeless

    def _with_cache_sizes(self, series: bytes) -> bytes:
        if (sizes := self._cache_sizes.get(series)) is None:
            return series
        return _CACHE_SIZE.sub(lambda label: b'%b="%d"' % (label[1], sizes[label[1]]), series)
