"""What differs between operating systems. No other file of the core uses a POSIX-only name."""

import contextlib
import ctypes
import os
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

_GRACE_SECONDS = 2.0  # for a child that is told to stop to remove its unfinished builds

# A child's status after the system's answer to a lack of memory, or a user's or a scheduler's.
STOPPED_FROM_OUTSIDE = frozenset(
    -getattr(signal, name)
    for name in ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")
    if hasattr(signal, name)
)


def at_fork(**calls: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**calls)


def already_loaded(soname: str) -> ctypes.CDLL | None:
    """A shared library, if this process has it."""
    with contextlib.suppress(OSError, AttributeError):
        return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    return None


def is_private(path: Path) -> bool:
    """Whether only this user, or root, can have written what is in the folder.

    Windows has access lists in place of owners and modes, and those are not read.
    """
    info = path.stat()
    if not hasattr(os, "geteuid"):
        return True
    return info.st_uid in (os.geteuid(), 0) and not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def total_memory() -> int:
    """The machine's bytes, or its container's. It is 0 where the system does not say."""
    if not hasattr(os, "sysconf"):
        return 0
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return total


def describe_status(status: int) -> str:
    """How a child ended, in words."""
    return (status < 0 and signal.strsignal(-status)) or f"exit status {status}"


def start_child(
    command: Sequence[str | Path], environment: Mapping[str, str], log: BinaryIO
) -> subprocess.Popen[bytes]:
    """A process that leads a group of its own, which the terminal's Ctrl-C does not reach.

    Its standard input is a pipe that closes when this process dies. See `take_parent_pipe`.
    """
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Windows ignores this, and has the next in its place
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def stop_child(child: subprocess.Popen[bytes]) -> None:
    """End the child and all that it started. On Windows, only the child."""
    with child:  # which closes the pipe, and waits
        if not hasattr(os, "killpg"):
            child.terminate()
            return
        try:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGINT)
                    child.wait(_GRACE_SECONDS)
        finally:
            # macOS refuses to signal a group of zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def take_parent_pipe() -> int:
    """In a child, the descriptor whose end of file means that the parent has died.

    It stops being standard input: on Windows, loading a library may hang while a thread reads that.
    """
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe


def stop_self() -> None:
    """In a child, what `stop_child` would have done to it."""
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGINT)
        time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
