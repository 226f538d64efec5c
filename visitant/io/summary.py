"""A reader's summary of the rows kept and dropped, the unused columns and its assumptions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from html import escape
from typing import Any, Self

from visitant.terminal import escape_control_characters


@dataclass(frozen=True)
class TableSummary:
    """One table's row count, dropped rows as (reason, count), and unused (column, reason)."""

    name: str
    source: str
    rows_kept: int
    dropped_rows: tuple[tuple[str, int], ...] = ()
    unused_columns: tuple[tuple[str, str], ...] = ()

    @property
    def rows_read(self) -> int:
        """The number of rows below the header, kept or dropped."""
        return self.rows_kept + sum(count for _, count in self.dropped_rows)


@dataclass(frozen=True, repr=False)
class ReadSummary:
    """The result of a log's ``summary()``: (label, value) `facts`, `tables` and `assumptions`."""

    title: str
    facts: tuple[tuple[str, int | str], ...] = ()
    tables: tuple[TableSummary, ...] = ()
    assumptions: tuple[str, ...] = ()

    def add_assumption(self, note: str) -> Self:
        """Return a copy with `note` appended to `assumptions`."""
        return replace(self, assumptions=(*self.assumptions, note))

    def build_sections(self) -> list[tuple[str, list[str]]]:
        """Return the summary as (heading, lines of plain text) pairs."""
        facts = [f"{k}: {v:,}" if isinstance(v, int) else f"{k}: {v}" for k, v in self.facts]
        sections = [(self.title, facts)]
        for table in self.tables:
            lines = [f"kept {table.rows_kept:,} of {table.rows_read:,} rows"]
            lines += [f"left out {count:,}: {reason}" for reason, count in table.dropped_rows]
            by_reason: dict[str, list[str]] = {}
            for column, reason in table.unused_columns:
                by_reason.setdefault(reason, []).append(column)
            lines += [f"not used ({key}): {', '.join(names)}" for key, names in by_reason.items()]
            sections.append((f"{table.name.capitalize()} table ({table.source})", lines))
        if self.assumptions:
            sections.append(("Assumptions", list(self.assumptions)))
        return sections

    def to_dict(self) -> dict[str, Any]:
        """Serialize to JSON-compatible data. The keys are part of the saved format."""
        tables = [
            {"name": table.name, "source": table.source, "rows_kept": table.rows_kept}
            | {"left_out": dict(table.dropped_rows), "unused_columns": dict(table.unused_columns)}
            for table in self.tables
        ]
        facts, assumptions = dict(self.facts), list(self.assumptions)
        return {"title": self.title, "facts": facts, "tables": tables, "assumptions": assumptions}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Deserialize the output of `to_dict`."""
        tables = tuple(
            TableSummary(
                *(table[key] for key in ("name", "source", "rows_kept")),
                *(tuple(table[key].items()) for key in ("left_out", "unused_columns")),
            )
            for table in data["tables"]
        )
        return cls(data["title"], tuple(data["facts"].items()), tables, tuple(data["assumptions"]))

    def __repr__(self) -> str:
        sections = ("\n  ".join([heading, *lines]) for heading, lines in self.build_sections())
        return escape_control_characters("\n".join(sections))

    def _repr_html_(self) -> str:
        return "".join(
            f"<h4>{escape(heading)}</h4>"
            f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"
            for heading, lines in self.build_sections()
        )
