"""Runs a test's function in a new interpreter."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import quantops

SCRIPT = """
import runpy, sys
installed, checkout, file, function = sys.argv[1:]
# The package under test is imported before the checkout, with its source folder, goes on the path.
sys.path.insert(0, installed)
import quantops
sys.path[0] = checkout
runpy.run_path(file)[function]()
"""


def run_in_new_process(function, **environment):
    folders = Path(quantops.__file__).parents[1], Path(__file__).parents[2]
    command = [sys.executable, "-c", SCRIPT, *folders, inspect.getfile(function), function.__name__]
    finished = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr
