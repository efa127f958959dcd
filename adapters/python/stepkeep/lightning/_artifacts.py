"""Checkpoints for a logger's `log_model`, which uploads files and passes folders over."""

import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


def uploads_checkpoints(logger: object) -> bool:
    """Whether `logger` has `log_model` on. Most kinds of logger have no such option."""
    return bool(getattr(logger, "_log_model", False))


class TarArchives:
    """Stands in for a ModelCheckpoint. Each path is a tar file, made when the logger asks for it."""

    save_top_k = 1
    current_score = best_model_score = None

    def __init__(self, callback: Any, parent: str) -> None:
        self._callback = callback
        Path(parent).mkdir(parents=True, exist_ok=True)
        self._scratch = TemporaryDirectory(prefix=".stepkeep-upload-", dir=parent)

    @property
    def last_model_path(self) -> str:
        return self._archive(self._callback.last_model_path)

    @property
    def best_model_path(self) -> str:
        return self._archive(self._callback.best_model_path)

    def _archive(self, folder: str) -> str:
        if not folder:
            return ""
        archive = Path(self._scratch.name, f"{Path(folder).name}.tar")
        if archive.exists():
            return str(archive)
        wanted = {
            Path(self._callback.last_model_path).name,
            Path(self._callback.best_model_path).name,
        }
        for earlier in archive.parent.iterdir():
            if earlier.stem not in wanted:
                earlier.unlink()
        try:
            with tarfile.open(archive, "w") as tar:
                tar.add(folder, Path(folder).name)
        except FileNotFoundError:  # It was pruned for a newer one, which the logger gets next.
            archive.unlink()
            return ""
        return str(archive)
