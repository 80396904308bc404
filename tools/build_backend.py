"""setuptools' build back end, which also asks for torch when there is none to build against."""

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from tools.supported import TORCH_MINORS
from tools.target_torch import requirement, torch_dirs

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if torch_dirs() else [requirement(TORCH_MINORS)]


get_requires_for_build_editable = get_requires_for_build_wheel
