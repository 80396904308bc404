"""Installs programs from conda-forge into the cache, with micromamba."""

import shutil
import subprocess
from pathlib import Path

from tools.fetch_torch import CACHE


def install(*packages: str, platform: str = "linux-64") -> Path:
    """Returns the folder that holds these packages."""
    folder = CACHE / "-".join([platform, *packages]).replace("=", "-")
    if not (folder / "complete").exists():
        if not shutil.which("micromamba"):
            raise SystemExit(f"micromamba was not found. It is needed to install {', '.join(packages)}.")
        shutil.rmtree(folder, ignore_errors=True)
        options = [
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel=conda-forge",
            f"--platform={platform}",
        ]
        subprocess.check_call(["micromamba", "create", *options, "--prefix", folder, *packages])
        (folder / "complete").touch()
    return folder
