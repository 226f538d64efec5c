"""Input size limits, the memory available, and the memory that a fit needs."""

from functools import cache

import duckdb
import pyarrow as pa

from visitant.errors import InputError

MAX_ROWS = 200_000_000
MAX_TEXT_BYTES = 2_000_000_000
_DUCKDB_MEMORY_FRACTION = 0.8  # DuckDB's default `memory_limit`, over the total memory
MAX_ACTIVITIES = 200
MAX_ACTIONS = 32
MAX_COVARIATES = 32
MAX_YEARS = 30


def check_limit(count: int, limit: int, description: str, remedy: str) -> None:
    """Raise `InputError` if `count` exceeds `limit`."""
    if count > limit:
        raise InputError(f"{count:,} {description}, and the limit is {limit:,}. {remedy}")


@cache
def get_total_memory() -> float:
    """Return the machine's or container's memory in bytes, which DuckDB detects portably."""
    with duckdb.connect() as connection:
        query = "SELECT parse_formatted_bytes(current_setting('memory_limit'))"
        return float(connection.sql(query).fetchall()[0][0]) / _DUCKDB_MEMORY_FRACTION


def release_arrow_memory() -> None:
    """Return freed Arrow buffers to the system; Arrow keeps them, and NumPy cannot reuse them."""
    pa.default_memory_pool().release_unused()


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.{1 if byte_count < 1e10 else 0}f} GB"


def estimate_fit_memory(visit_count: int, anonymous_count: int, activity_count: int) -> float:
    """Estimate the peak bytes of `em`; fitted to `benchmarks.reading` and `benchmarks.scaling`."""
    # The owner scorer's training arrays stop growing at 16,000 visits.
    training_bytes = 30_000 * min(visit_count, 16_000) * bool(anonymous_count)
    visit_bytes = 53 * visit_count * (activity_count + 10) + 3000 * anonymous_count
    return 0.5e9 + training_bytes + visit_bytes
