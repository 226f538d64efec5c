"""A fit as one netCDF file: ArviZ's groups, the record as arrays and JSON, and a checksum."""

import json
from hashlib import sha256
from io import BytesIO
from os import PathLike

import xarray as xr

from visitant.errors import InputError
from visitant.io.atomic_write import expand_path, write_file
from visitant.posterior.record import Record
from visitant.posterior.storage.codecs import Arrays
from visitant.posterior.storage.migrations import migrate_record
from visitant.posterior.storage.schema import FORMAT, RECORD

RECORD_GROUP = "visitant"
# HDF5 ignores bytes past its own end, so the file's last line can hold its checksum.
CHECKSUM_PREFIX, FIRST_FORMAT_WITH_CHECKSUM = b"\nsha256:", 3
TRAILER_LENGTH = len(CHECKSUM_PREFIX) + 64


def write_fit(
    path: str | PathLike[str], idata: xr.DataTree, record: Record, overwrite: bool
) -> None:
    """Write the file atomically."""
    arrays: Arrays = {}
    attrs = {"format": FORMAT, "record": json.dumps(RECORD.encode(record, "", arrays))}
    # Each array has axes of its own, as netCDF names every axis.
    variables = {
        name: ([f"{name}:{axis}" for axis in range(array.ndim)], array)
        for name, array in arrays.items()
    }
    tree = idata.copy()
    tree[RECORD_GROUP] = xr.Dataset(variables, attrs=attrs)
    # Built in memory, since HDF5 crashes the process when one of its own writes fails.
    content = tree.to_netcdf(engine="h5netcdf")
    write_file(path, b"".join([content, _compute_trailer(content)]), overwrite)


def read_fit(path: str | PathLike[str]) -> tuple[xr.DataTree, Record]:
    """Read a file that `write_fit` wrote, in this version or an earlier one."""
    if not (path := expand_path(path)).is_file():
        raise InputError(f"There is no saved fit at {path}.")
    try:
        # Opened by path, HDF5 could reuse the handle of a file that has since been replaced.
        content = path.read_bytes()
        has_checksum = content[-TRAILER_LENGTH:].startswith(CHECKSUM_PREFIX)
        if has_checksum and not content.endswith(
            _compute_trailer(memoryview(content)[:-TRAILER_LENGTH])
        ):
            raise ValueError("The checksum does not match.")
        tree = xr.load_datatree(BytesIO(content), engine="h5netcdf")
        group = tree[RECORD_GROUP]
        if (version := group.attrs["format"]) > FORMAT:
            raise InputError(
                f"{path} is in format {version}, and this visitant reads up to format {FORMAT}. "
                "Upgrade visitant."
            )
        if version >= FIRST_FORMAT_WITH_CHECKSUM and not has_checksum:
            raise ValueError("The checksum is missing.")
        saved = json.loads(group.attrs["record"])
        arrays = {str(name): values.to_numpy() for name, values in group.data_vars.items()}
        migrate_record(saved, arrays, version)
        record = RECORD.decode(saved, arrays)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a complete saved fit: it is truncated, corrupt or of another type. "
            "Copy it again, or fit and save again."
        ) from error
    return tree.drop_nodes(RECORD_GROUP), record


def _compute_trailer(content: bytes | memoryview) -> bytes:
    return CHECKSUM_PREFIX + sha256(content).hexdigest().encode()
