"""Runs `pytest -m sanitize` on the installed quantops under compute-sanitizer's tools, all at once.

Arguments that this script does not know go to pytest.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_OUR_KERNELS = ("--kernel-name", "kns=quantops")
TOOLS = {
    "memcheck": _OUR_KERNELS,
    "racecheck": _OUR_KERNELS,
    "synccheck": _OUR_KERNELS,
    # It has to see torch's kernels too, or all that they wrote would count as uninitialised.
    "initcheck": (),
}


def start(tool: str, log: Path, pytest_arguments: list[str]) -> subprocess.Popen[bytes]:
    sanitizer = ["compute-sanitizer", "--tool", tool, *TOOLS[tool], "--target-processes", "all"]
    sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no", "--require-cuda-init", "no"]
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--device",
        "cuda",
        "-m",
        "sanitize",
    ]
    # Inside a cached block, an access past a tensor's end would go unnoticed.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with log.open("w") as output:
        command = [*sanitizer, *pytest, *pytest_arguments]
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)


def report(tool: str, status: int, log: Path) -> bool:
    text = log.read_text(errors="replace")
    counts = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", text)
    clean = status == 0 and set(counts) == {"0"}
    print(f"=== {tool}: {'clean' if clean else 'FAILED'} ({log})")
    print(*text.splitlines()[-3 if clean else -30 :], sep="\n", flush=True)
    return clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="only this one; may be repeated")
    parser.add_argument(
        "--logs", type=Path, default=ROOT / "build/sanitize-gpu", help="folder for the full logs"
    )
    arguments, pytest_arguments = parser.parse_known_args()
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")

    arguments.logs.mkdir(parents=True, exist_ok=True)
    logs = {tool: arguments.logs / f"{tool}.log" for tool in arguments.tool or TOOLS}
    workers = min(4, len(os.sched_getaffinity(0)) // len(logs))
    runs = {tool: start(tool, log, [f"-n{workers}", *pytest_arguments]) for tool, log in logs.items()}
    results = [report(tool, run.wait(), logs[tool]) for tool, run in runs.items()]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
