"""Finished replications on disk: a directory for each cell's settings, and a file for each run."""

import json
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import pandas as pd
from filelock import BaseFileLock, FileLock
from pyarrow import ArrowInvalid

from visitant.errors import InputError
from visitant.io.atomic_write import stage_files
from visitant.studies.plan import Cell

COLUMNS = ["value", "lower", "upper", "truth", "ess", "r_hat"]


class ReplicationStore:
    """One cell's replications. The directory depends on the settings and the package version."""

    def __init__(self, output_directory: Path, cell: Cell):
        self.cell = cell
        self._settings = json.dumps(cell.settings | {"visitant": version("visitant")}, indent=1)
        digest = sha256(self._settings.encode()).hexdigest()[:12]
        self.directory = output_directory / "replications" / f"{cell.name}.{digest}"

    def has_replication(self, replication: int) -> bool:
        """Whether the replication is saved."""
        return self._get_path(replication).exists()

    def create_lock(self, replication: int) -> BaseFileLock:
        """The lock to hold while the replication runs; it is released if the process exits."""
        if not (self.directory / "settings.json").exists():
            with stage_files(self.directory) as scratch:
                (scratch / "settings.json").write_text(self._settings, encoding="utf-8")
        return FileLock(self.directory / f".{replication}.lock")

    def save_replication(self, replication: int, rows: pd.DataFrame) -> None:
        """Write the replication's rows atomically."""
        table = rows.reindex(columns=COLUMNS).astype(float).rename_axis("quantity").reset_index()
        with stage_files(self.directory) as scratch:
            table.to_parquet(scratch / self._get_path(replication).name, index=False)

    def load_replication(self, replication: int) -> pd.DataFrame:
        """Read the replication's rows, and add the cell's name and labels."""
        path, cell = self._get_path(replication), self.cell
        try:
            rows = pd.read_parquet(path)
        except (OSError, ArrowInvalid) as error:
            raise InputError(f"{path} cannot be read. Delete it to run it again.") from error
        labels = {"cell": cell.name, **cell.labels, "replication": replication}
        return rows.assign(**labels)[[*labels, *rows]]

    def count_other_settings(self) -> int:
        """Count this cell's replications that were saved with other settings."""
        paths = self.directory.parent.glob(f"{self.cell.name}.*/*.parquet")
        return sum(path.parent != self.directory for path in paths)

    def _get_path(self, replication: int) -> Path:
        return self.directory / f"{replication:04}.parquet"
