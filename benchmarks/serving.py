"""Races `vllm serve --quantization gemm_router` against the stock server, over HTTP on loopback.

Other arguments go to both servers. Each is asked as soon as it is up, so a late check would show.
"""

import argparse
import contextlib
import itertools
import json
import os
import shlex
import signal
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

HOST = "127.0.0.1"
PROMPTS = [
    "January, February, March, April, May,",
    "one, two, three, four, five, six,",
    "Monday, Tuesday, Wednesday,",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,",
]
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server(NamedTuple):
    url: str
    process: "subprocess.Popen[bytes]"


class Answer(NamedTuple):
    """Its tokens, and when each piece of the stream arrived."""

    tokens: list[int]
    times: list[float]


@contextlib.contextmanager
def serving(command: Sequence[str], log: IO[Any] | None = None) -> Iterator[Server]:
    """Start a server on a free port, wait until it is healthy, and stop it with its workers."""
    with socket.socket() as free:
        free.bind((HOST, 0))
        port = free.getsockname()[1]
    whole, url = [*command, "--host", HOST, "--port", str(port)], f"http://{HOST}:{port}"
    process = subprocess.Popen(whole, stdout=log, stderr=log, start_new_session=True)
    try:
        while True:
            with contextlib.suppress(OSError), _open(f"{url}/health", timeout=5):
                break
            if process.poll() is not None:
                raise RuntimeError(f"{shlex.join(whole)} ended with status {process.returncode}")
            time.sleep(0.5)
        yield Server(url, process)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stream(url: str, prompt: str | list[int], count: int) -> Answer:
    """One greedy completion."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    data = json.dumps(body | {"stream": True, "return_token_ids": True}).encode()
    headers, answer = {"Content-Type": "application/json"}, Answer([], [])
    with _open(
        urllib.request.Request(f"{url}/v1/completions", data, headers), timeout=600
    ) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                answer.times.append(time.perf_counter())
                answer.tokens.extend(json.loads(line[6:])["choices"][0]["token_ids"])
    return answer


def at_once(url: str, prompts: Sequence[str | list[int]], count: int) -> list[Answer]:
    """A request for each prompt, all at the same time."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: stream(url, prompt, count), prompts))


def measure(
    url: str, clients: int, count: int, rounds: int
) -> tuple[float, float, list[list[int]]]:
    """Median tokens a second with the prompts' time counted, the worst gap, and the tokens."""
    prompts, speeds, gaps = list(itertools.islice(itertools.cycle(PROMPTS), clients)), [], []
    for _ in range(rounds):
        start = time.perf_counter()
        answers = at_once(url, prompts, count)
        speeds.append(sum(len(one.tokens) for one in answers) / (time.perf_counter() - start))
        gaps.append(max(b - a for one in answers for a, b in itertools.pairwise(one.times)))
    return statistics.median(speeds), max(gaps), [answer.tokens for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", default="vllm", help="the command that stands for `vllm`")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--tokens", type=int, default=32, help="for each request")
    parser.add_argument("--rounds", type=int, default=5)
    options, rest = parser.parse_known_args()
    results = []
    for ours in ([], ["--quantization", "gemm_router"]):
        with serving([*shlex.split(options.vllm), "serve", options.model, *ours, *rest]) as server:
            results.append(
                [measure(server.url, n, options.tokens, options.rounds) for n in options.clients]
            )
    print("clients   tokens/s: stock   ours   worst gap, ms: stock   ours   same answers")
    for clients, stock, routed in zip(options.clients, *results, strict=True):
        same = sum(a == b for a, b in zip(stock[2], routed[2], strict=True))
        speeds, gaps = (
            f"{stock[0]:17.1f}{routed[0]:7.1f}",
            f"{1e3 * stock[1]:23.0f}{1e3 * routed[1]:7.0f}",
        )
        print(f"{clients:7} {speeds}{gaps}{same:10} of {clients}")


if __name__ == "__main__":
    main()
