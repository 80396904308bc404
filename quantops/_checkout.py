"""Lets Python run from the root of a checkout, where the source folder hides the installed package."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def use_installed_copy() -> None:
    """Replaces the half-imported source package with the first built one on `sys.path`."""
    built = [entry for entry in sys.path if (Path(entry) / "quantops" / "lib").is_dir()]
    spec = PathFinder.find_spec("quantops", built)
    if spec is None or spec.loader is None:
        source = Path(__file__).resolve().parent
        raise ImportError(
            f"quantops: {source} holds only sources, and no built copy is installed. "
            f"Run `pip install .` in {source.parent}."
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == "quantops"]:
        del sys.modules[name]
    sys.modules["quantops"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
