"""A model's folder: its config, and its tensors, which are read one at a time."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantops.checkpoints import Config, check_config

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# Where older exports keep their quantization config, and the method that each file implies.
_SIDE_CONFIGS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# What has been read from an open file stays in memory until it is closed.
_MOST_MAPPED_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if isinstance(content, dict):
        return content
    raise ValueError(f"{path} holds no JSON object")


def fetch(source: str | os.PathLike[str], **download_options: Any) -> Path:
    """The folder `source`, or a snapshot of the hub's model of that name."""
    path = Path(source)
    if path.is_dir():
        return path
    if not isinstance(source, str) or not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise FileNotFoundError(f"{source} is neither a folder nor a hub name of the form owner/name")
    if path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} has no folder {path.name}")
    return Path(snapshot_download(source, **download_options))


def _quantization_config(folder: Path, config: dict[str, Any]) -> Config | None:
    for part in (config, config.get("text_config") or {}):
        if found := part.get("quantization_config") or part.get("compression_config"):
            # GPTQ's own file can have fields that transformers drops, such as the version.
            is_gptq = found.get("quant_method") == "gptq" and (folder / "quantize_config.json").exists()
            return (read_json(folder / "quantize_config.json") if is_gptq else {}) | dict(found)
    for name, method in _SIDE_CONFIGS.items():
        if (folder / name).exists():
            return {"quant_method": method} | read_json(folder / name)
    return None


class Checkpoint:
    """The files of a transformers or diffusers model, chosen as that library would choose them."""

    def __init__(
        self, source: str | os.PathLike[str], subfolder: str = "", variant: str | None = None, **hub: Any
    ) -> None:
        def fetched(*patterns: str) -> Path:
            return (
                fetch(source, allow_patterns=[str(Path(subfolder, each)) for each in patterns], **hub)
                / subfolder
            )

        folder = self.folder = fetched("*.json", "*.py")
        if (folder / "adapter_config.json").exists():
            raise ValueError(f"{folder} holds an adapter, which must be merged or added to the loaded model")
        if (folder / "model_index.json").exists():
            raise ValueError(
                f"{folder} holds a pipeline. Name one of its models, as in subfolder='transformer'"
            )
        self.config = read_json(folder / "config.json")
        self.is_diffusers = "_class_name" in self.config
        self.quantization = _quantization_config(folder, self.config)
        if self.quantization is not None:
            check_config(self.quantization)

        stem, tag = (
            "diffusion_pytorch_model" if self.is_diffusers else "model",
            f".{variant}" if variant else "",
        )
        single, index = f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json"
        is_sharded = (folder / index).exists() and (
            self.is_diffusers or not (fetched(single) / single).exists()
        )
        entry = folder / self.config.get("transformers_weights", index if is_sharded else single)
        names = (
            sorted({*read_json(entry)["weight_map"].values()}) if entry.suffix == ".json" else [entry.name]
        )
        fetched(*names)
        self.weight_files = {entry, *(folder / name for name in names)}
        self.paths: dict[str, Path] = {}
        self.headers: dict[Path, dict[str, str]] = {}
        self.meta_tensors: dict[str, Tensor] = {}
        for name in names:
            self._list_tensors(folder / name)
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def _list_tensors(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing. Weights have to be in safetensors files")
        try:
            with safe_open(path, "pt") as file:
                self.headers[path] = file.metadata() or {}
                for key in file.offset_keys():
                    if self.paths.setdefault(key, path) != path:
                        raise ValueError(f"{key} is in both {self.paths[key]} and {path}")
                    self.meta_tensors[key] = file.get_tensor(key).to("meta")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error

    def read(self, key: str) -> Tensor:
        """The tensor may be a view of the file."""
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open_files, self._mapped_bytes = {}, 0
        path = self.paths[key]
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        self._mapped_bytes += self.meta_tensors[key].nbytes
        tensor: Tensor = self._open_files[path].get_tensor(key)
        return tensor
