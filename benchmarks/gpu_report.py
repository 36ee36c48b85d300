"""Races the router against stock torch and self-tests it, in ten minutes, and writes one report.

It covers dense, quantized, grouped and MoE matmuls at 1, 16 and 2048 tokens, in eager mode, in
graphs and under torch.compile. The report starts with every case where the router is over 3%
slower, followed by any failures. Only a failure makes the exit status 1. To shorten it, pass
--seconds, or a filter such as --only int4.

It needs no network and installs nothing: it runs the checkout with the Python that starts it.
Each step is a subprocess with a time limit, and the report is written again after each.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from gpu_pages import Result, figures, summary, table
from gpu_races import FULL, MODES, SMALL, shapes_to_compile

ROOT = Path(__file__).resolve().parent.parent
# The share of the time by which each step must end. One that ends early leaves the next more.
ENDS = {"eager": 0.4, "compiled": 0.62, "selftest": 0.8, "compile": 0.9, "tuned": 1.0}
PATIENCE = 0.2  # the share that one race may take, with its trials, before it counts as hung
TITLES = {"eager": "Untuned", "compiled": "Untuned, under torch.compile", "tuned": "Tuned"}


def environment(folder: Path, wheels: Path | None) -> dict[str, str]:
    """Variables under which a Python finds the checkout, its backends, and the wheels' packages."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    info = folder / f"gemm_router-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    points = [f"{name} = {to}" for name, to in project["entry-points"]["gemm_router"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[gemm_router]", *points]))
    for wheel in wheels.glob("*.whl") if wheels else ():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    paths = [folder, ROOT, ROOT / "backends", *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


class Ending(NamedTuple):
    """How a step ended. `status` is None if its time ran out."""

    out: str
    log: list[str]
    seconds: float
    status: int | None

    def death(self, section: str) -> str:
        return f"its process ended with status {self.status}; the log is under {section}"

    def __str__(self) -> str:
        how = "stopped at its time limit" if self.status is None else f"exit status {self.status}"
        lines = [line for line in self.log if self.status or "Warning" in line]
        said = "".join(f"    {line}" for line in list(dict.fromkeys(lines))[-40:])
        return f"{self.seconds:.0f} s, {how}.\n\n{said}".strip()


def run(arguments: list[str], variables: dict[str, str], seconds: float) -> Ending:
    """Run Python, and leave none of its processes behind."""
    start, status = time.monotonic(), None
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        command = [sys.executable, *arguments]
        child = subprocess.Popen(
            command, env=variables, stdout=out, stderr=log, start_new_session=True
        )
        try:
            status = child.wait(max(1, seconds))
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGINT)  # so that it ends its own children
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        child.wait(), out.seek(0), log.seek(0)
        return Ending(out.read(), log.readlines(), time.monotonic() - start, status)


class Report:
    """The steps so far. `planned` names the races of each mode."""

    def __init__(
        self, path: Path, variables: dict[str, str], seconds: float, planned: dict[str, list[str]]
    ) -> None:
        self.path, self.variables, self.seconds, self.planned = path, variables, seconds, planned
        self.start = time.monotonic()
        self.heading: list[str] = []
        self.results: list[Result] = []
        self.sections: dict[str, list[str]] = {}

    def left(self, step: str) -> float:
        """The seconds that a step has."""
        return self.start + ENDS[step] * self.seconds - time.monotonic()

    def write(self) -> None:
        parts = [*self.heading, *summary(self.results, self.planned)]
        for title, section in self.sections.items():
            parts += [f"## {title}", *section]
        self.path.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")

    def command(self, title: str, arguments: list[str], seconds: float) -> Any:
        """Add one of `gemm-router`'s tables."""
        print("running", *arguments, file=sys.stderr)
        ending = run(["-m", "gemm_router.cli", *arguments, "--json"], self.variables, seconds)
        found: Any = {}
        with contextlib.suppress(ValueError):  # a library may print too
            found = json.loads(ending.out[max(0, ending.out.rfind("\n{\n")) :])
        rows = found if isinstance(found, list) else found.get("results", [])
        cells = [rows[0], *(row.values() for row in rows)] if rows else []
        self.sections[title] = [table(cells) if cells else "", str(ending)]
        if ending.status:
            self.results.append(Result(arguments[0], "", {}, ending.death(title)))
        self.write()
        return rows

    def races(self, mode: str, options: list[str]) -> None:
        """Add one mode's. After a process ends early, another goes on with the next race."""
        todo, endings = self.planned[mode], []
        while todo and self.left(mode) > 0:
            print(f"racing {len(todo)} products, {mode}", file=sys.stderr)
            script = [str(ROOT / "benchmarks/gpu.py"), mode, *todo, *options]
            endings.append(ending := run(script, self.variables, self.left(mode)))
            lines = [json.loads(line) for line in re.findall(r'{"race": .*}$', ending.out, re.M)]
            found = {line["race"]: line.get("entries", {}) for line in lines}
            results = [Result(mode, race, entries) for race, entries in found.items()]
            if ending.status:
                last = results.pop() if results else Result(mode, "", {})
                results.append(last._replace(death=ending.death(TITLES[mode])))
            self.results += [result for result in results if result.faults or result.is_timed]
            mine = (result for result in self.results if result.mode == mode)
            self.sections[TITLES[mode]] = [figures(mine), *map(str, endings)]
            self.write()
            todo = [race for race in todo if race not in found] if found else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument(
        "--only", action="append", help="race only products with this in their name"
    )
    parser.add_argument("--rehearse", action="store_true", help="small sizes, on the CPU")
    args = parser.parse_args()
    planned = {
        mode: [name for name in map(str, races) if any(text in name for text in args.only or [""])]
        for mode, races in MODES.items()
    }
    if not any(planned.values()):
        parser.error(f"--only matches none of: {'; '.join(map(str, MODES['eager']))}")
    place = ["--device", "cpu"] if args.rehearse else []
    options = [*place, f"--patience={max(1, PATIENCE * args.seconds)}"]
    options += ["--small", "--compiler=aot_eager"] * args.rehearse
    with tempfile.TemporaryDirectory() as name:
        report = Report(args.out, environment(Path(name), args.wheels), args.seconds, planned)
        ask = (
            "import torch, gemm_router as gr; print(gr.probe(), torch.__version__, sep=', torch ')"
        )
        ending = run(["-c", ask], report.variables, 60)
        if ending.status != 0 or (ending.out.startswith("cpu") and not args.rehearse):
            sys.exit(f"no GPU was found; --rehearse runs without one\n{ending}")
        title = (
            "# Rehearsal on the CPU, whose times mean nothing" if args.rehearse else "# GPU report"
        )
        report.heading = [title, f"{ending.out.strip()}, Python {sys.version.split()[0]}."]
        statuses = report.command("Backends", ["list-backends", *place], 30)
        report.races("eager", options)
        report.races("compiled", options)

        if not args.only:
            names = [status["name"] for status in statuses if status["available"]]
            for done, backend in enumerate(names):
                share = max(0, report.left("selftest")) / (len(names) - done)
                # The rest goes to starting processes, and to cases that are under way.
                seconds = 3 if args.rehearse else share / 3
                testing = ["selftest", "--no-build", f"--backend={backend}", f"--seconds={seconds}"]
                report.command(f"Self-test of {backend}", [*testing, *place], share)
            shapes = Path(name, "shapes.csv")
            shapes.write_text(shapes_to_compile(SMALL if args.rehearse else FULL))
            building = ["compile", "--shapes", str(shapes), "--all-tactics", *place]
            report.command("Builds", building, report.left("compile"))
        report.races("tuned", options)
    print(f"wrote {args.out}")
    sys.exit(any(result.faults for result in report.results))


if __name__ == "__main__":
    main()
