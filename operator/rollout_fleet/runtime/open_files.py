"""The limit on open files. Every open request takes a socket, and a process often starts with only 1,024."""

import contextlib
import sys


def allow_open_files(wanted: int) -> int:
    """Raises the process's soft limit as far as it may, and returns how many of `wanted` it can open."""
    if sys.platform == "win32":
        return wanted  # its sockets are under no such limit
    import resource

    def capped(limit: int) -> int:
        return wanted if limit == resource.RLIM_INFINITY else min(limit, wanted)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if capped(soft) < capped(hard):
        with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (capped(hard), hard))
    return capped(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
