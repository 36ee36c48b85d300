"""Starts the tests' Python subprocesses as forks of one that has imported torch, and nothing else.

That import is most of a short process's time. Each fork is a real process, with the arguments,
environment, folder, files and session that it was given. A command that a fork cannot stand for
starts as usual, and so does every one in a test that uses the `fresh_processes` fixture.
"""

import contextlib
import gc
import importlib
import inspect
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
import warnings

RealPopen, PYTHON = subprocess.Popen, sys.executable
# Variables that take effect before a fork could set them.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_", "MKL_", "ATEN_", "CUDA_")
FLAGS = ("-P", "-u", "-Wignore")
NO_TORCH = ("pip", "build")
MOST_BYTES, MOST_FILES, HIGH_FILE = 1 << 20, 64, 768


def python_path(environment):
    folders = str(environment.get("PYTHONPATH", "")).split(os.pathsep)
    return [os.path.abspath(folder) for folder in folders if folder]


def read_at_start(environment):
    """Those variables, and the `sitecustomize` that Python would run."""
    named = {name: str(value) for name, value in environment.items() if name != "PYTHONPATH"}
    scripts = (f"{folder}/sitecustomize.py" for folder in python_path(environment))
    early = {name: value for name, value in named.items() if name.startswith(READ_AT_START)}
    return early, next(filter(os.path.exists, scripts), None)


def split_command(command):
    """Python's flags and the words after them, or None if a fork cannot run the command."""
    if not isinstance(command, list | tuple) or command[0] != PYTHON:
        return None
    flags, words = [], [os.fsdecode(word) for word in command[1:]]
    while words and words[0] in FLAGS:
        flags.append(words.pop(0))
    match words:
        case ["-m", name, *_] if name not in NO_TORCH:
            return flags, words
        case [first, *_] if first == "-c" or first.endswith(".py"):
            return flags, words
    return None


class Popen(RealPopen):
    """The child is the server's, so its exit status comes through a socket."""

    environment = requests = server = _replies = None
    _starting = threading.Lock()

    @classmethod
    def _connect(cls):
        with cls._starting:
            if cls.requests is None:
                cls.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    files = [theirs.fileno(), cls.requests.fileno()]
                    cls.server = RealPopen(
                        [PYTHON, "-P", __file__, *map(str, files)],
                        env=cls.environment,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL,
                        pass_fds=files,
                    )
        return cls.requests

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        environment = os.environ if given["env"] is None else given["env"]
        if (
            not (command := split_command(given["args"]))
            or any(given[name] for name in ("executable", "preexec_fn", "shell"))
            or read_at_start(environment) != read_at_start(self.environment)
        ):
            super()._execute_child(*arguments)
            return
        standard = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        files = {place: place if file == -1 else file for place, file in standard}
        files |= {file: file for file in given["pass_fds"]}
        request = (
            command,
            {name: os.fsdecode(value) for name, value in environment.items()},
            os.path.abspath(given["cwd"] or "."),
            list(files),
            given["start_new_session"],
        )
        replies, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            sent = [theirs.fileno(), *files.values()]
            socket.send_fds(self._connect(), [pickle.dumps(request)], sent)
        self._replies, self.pid, self._child_created = replies, int(replies.recv(32)), True
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*(given[name] for name in ends))

    def _try_wait(self, flags):
        if self._replies is None:
            return super()._try_wait(flags)
        try:
            status = int(self._replies.recv(32, socket.MSG_DONTWAIT if flags & os.WNOHANG else 0))
        except BlockingIOError:
            return 0, 0
        self._replies.close()
        return self.pid, status

    def _internal_poll(self, **options):
        if self._replies is None:
            return super()._internal_poll(**options)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode


def install(requests=None):
    """Has `subprocess` use the server, which starts when it is first needed."""
    if sys.platform == "linux":
        Popen.environment, Popen.requests, subprocess.Popen = dict(os.environ), requests, Popen


def serve(requests):
    """Returns only in a fork, with the request that it is for."""
    running, (woken, waker) = {}, socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # it only wakes the loop
    signal.set_wakeup_fd(waker.fileno())
    while sys.stdin not in (ready := select.select([sys.stdin, woken, requests], [], [])[0]):
        if woken in ready:
            woken.recv(4096)
            for pid in list(running):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with running.pop(pid) as replies, contextlib.suppress(OSError):
                        replies.send(b"%d" % status)
        if requests in ready:
            text, (reply, *files), _, _ = socket.recv_fds(requests, MOST_BYTES, MOST_FILES)
            replies = socket.socket(fileno=reply)
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for other in (requests, woken, waker, *running.values()):
                    other.close()
                return pickle.loads(text), replies, files
            running[pid] = replies
            for file in files:
                os.close(file)
    os._exit(0)  # the tests have ended


def moved_up(file):
    """The same file, under a number that no request names."""
    moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, HIGH_FILE)
    os.close(file)
    return moved


def become(request, replies, files):
    """Make this fork what the request asks for, and run its program."""
    (flags, words), environment, folder, places, new_session = request
    if new_session:
        os.setsid()
    with replies:
        replies.send(b"%d" % os.getpid())
    for place, file in zip(places, list(map(moved_up, files)), strict=True):
        os.dup2(file, place)
        os.close(file)
    own_path = [entry for entry in sys.path if entry not in python_path(os.environ)]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if "-u" in flags:
        sys.stdout.reconfigure(line_buffering=True)
    if "-Wignore" in flags:
        warnings.simplefilter("ignore")
    first = {"-c": "", "-m": folder}.get(words[0], os.path.dirname(os.path.abspath(words[0])))
    sys.path[:] = dict.fromkeys([first] * ("-P" not in flags) + python_path(os.environ) + own_path)
    importlib.invalidate_caches()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    import fcntl

    import torch  # noqa: F401

    listener, sender = (socket.socket(fileno=moved_up(int(file))) for file in sys.argv[1:])
    install(sender)  # for the forks' own subprocesses, such as torchrun's ranks
    gc.freeze()
    become(*serve(listener))
