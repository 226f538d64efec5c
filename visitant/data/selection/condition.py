"""A SQL condition as ANDs and ORs of predicates, parsed by DuckDB."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import duckdb
import numpy as np

from visitant.numerics.arrays import Flags

type Node = dict[str, Any]

_CONFIG: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # Makes ties in window functions deterministic.
}
_NEGATIONS = {"!~~": "~~", "!~~*": "~~*"}  # NOT LIKE and NOT ILIKE
_LIST_FUNCTIONS = {"contains", "list_contains", "list_value", "unnest"}


@contextmanager
def open_connection(timezone: str = "UTC") -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a connection that is isolated from files, the network, and the local zone and locale."""
    with duckdb.connect(config=_CONFIG) as connection:
        connection.execute("SET TimeZone = ?", [timezone])
        connection.execute("SET Calendar = 'gregorian'; SET lock_configuration = true")
        yield connection


@dataclass(frozen=True, eq=False)
class Predicate:
    """An expression with no top-level AND, OR or NOT. NULL is false, before any negation."""

    node: Node
    is_negated: bool

    def find_nodes(self, node_class: str) -> list[Node]:
        """Return the nodes of one class, such as ``FUNCTION``, at any depth."""
        return [node for node in _iterate_nodes(self.node) if node.get("class") == node_class]

    @cached_property
    def names(self) -> set[str]:
        """The column names, as written."""
        return {node["column_names"][0] for node in self.find_nodes("COLUMN_REF")}

    @cached_property
    def functions(self) -> set[str]:
        """The names of the functions and arithmetic operators."""
        return {node["function_name"].lower() for node in self.find_nodes("FUNCTION")}

    @cached_property
    def literals(self) -> list[Node]:
        """The ``kind`` and ``text`` of each constant other than NULL."""
        return [n["literal"] for n in self.find_nodes("CONSTANT") if "text" in n["literal"]]

    @cached_property
    def has_date(self) -> bool:
        """Whether a constant is an ISO date or time."""
        return any(re.match(r"\d{4}-\d\d-\d\d", literal["text"]) for literal in self.literals)

    @cached_property
    def is_membership(self) -> bool:
        """Whether it tests a single column for equality with one of several constants."""
        is_list_test = self.node["type"] == "FUNCTION" and "list_value" in self.functions
        return (
            (self.node["type"] in ("COMPARE_EQUAL", "COMPARE_IN") or is_list_test)
            and len(self.find_nodes("COLUMN_REF")) == 1
            and self.functions <= (_LIST_FUNCTIONS if is_list_test else set())
            and not any(map(self.find_nodes, ("CAST", "CASE", "WINDOW", "SUBQUERY")))
            and all(node is self.node for node in self.find_nodes("OPERATOR"))
        )

    def to_sql(self, replacements: Mapping[str, str] | None = None) -> str:
        """Return the SQL without its negation, with `replacements` for string constants."""
        node = json.loads(json.dumps(self.node))
        for item in _iterate_nodes(node):
            if replacements and item.get("kind") == "STRING":
                item["text"] = replacements.get(item["text"], item["text"])
        with open_connection() as connection:
            statement = _parse_select(connection, "1")
            statement["statements"][0]["node"]["select_list"] = [node]
            query = connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(statement)])
            return str(query.fetchall()[0][0]).removeprefix("SELECT ")


@dataclass(frozen=True, eq=False)
class Condition:
    """``AND`` or ``OR`` of its ``terms``. Negations are on the predicates only."""

    operator: str
    terms: tuple["Condition | Predicate", ...]

    @classmethod
    def from_sql(cls, text: str) -> "Condition":
        """Parse `text`. Raise `duckdb.Error` unless it is one expression."""
        duckdb.SQLExpression(text)
        with open_connection() as connection:
            statement = _parse_select(connection, f"({text}\n)")
        if statement["error"]:
            raise duckdb.ParserException(statement["error_message"])
        return cls("AND", (_build_term(statement["statements"][0]["node"]["select_list"][0]),))

    @property
    def predicates(self) -> list[Predicate]:
        """The predicates at any depth."""
        return [p for t in self.terms for p in ([t] if isinstance(t, Predicate) else t.predicates)]

    def combine_masks(self, values: Mapping[Predicate, Flags], row_count: int) -> Flags:
        """Evaluate the condition. Predicates that are absent from `values` are true."""
        unknown = np.ones(row_count, dtype=bool)
        terms = (
            values.get(term, unknown)
            if isinstance(term, Predicate)
            else term.combine_masks(values, row_count)
            for term in self.terms
        )
        return reduce(np.logical_and if self.operator == "AND" else np.logical_or, terms)

    def to_sql(self, is_included: Callable[[Predicate], bool]) -> str | None:
        """Return the SQL with the excluded predicates set to true, or None for a tautology."""
        terms = [
            term.to_sql(is_included)
            if isinstance(term, Condition)
            else ("NOT " * term.is_negated + term.to_sql() if is_included(term) else None)
            for term in self.terms
        ]
        if not any(terms) or (self.operator == "OR" and not all(terms)):
            return None
        included = list(filter(None, terms))
        return included[0] if len(included) == 1 else f"({f' {self.operator} '.join(included)})"


def has_window(text: str) -> bool:
    """Whether the condition `text` contains a window function."""
    return bool(re.search(r"(?i)\)\s*over\s*\(", text))


def _parse_select(connection: duckdb.DuckDBPyConnection, expression: str) -> Node:
    query = connection.execute("SELECT json_serialize_sql(?)", [f"SELECT {expression}"])
    return dict(json.loads(query.fetchall()[0][0]))


def _build_term(node: Node, is_negated: bool = False) -> Condition | Predicate:
    if node["type"] == "OPERATOR_NOT":
        return _build_term(node["children"][0], not is_negated)
    if node["class"] == "CONJUNCTION":
        operator = "AND" if (node["type"] == "CONJUNCTION_AND") != is_negated else "OR"
        return Condition(operator, tuple(_build_term(c, is_negated) for c in node["children"]))
    if node["type"] == "COMPARE_NOTEQUAL":
        return Predicate(node | {"type": "COMPARE_EQUAL"}, not is_negated)
    if name := _NEGATIONS.get(node.get("function_name", "")):
        renamed = {"function_name": name, "qualified_name": {"path": [name]}}
        return Predicate(node | renamed, not is_negated)
    return Predicate(node, is_negated)


def _iterate_nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, dict | list):
            yield from _iterate_nodes(child)
