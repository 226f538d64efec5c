"""Every public parameter has a NumPy-style docstring entry."""

import inspect
import re

import pytest

import visitant as vt

# A NumPy-style entry: one or more names, an optional type, then an indented description.
ENTRY_PATTERN = re.compile(r"^([\w*]+(?:, [\w*]+)*)(?: :.*)?\n {4}\S", re.MULTILINE)


def list_public_callables():
    for name in vt.__all__:
        value = getattr(vt, name)
        members = {x: getattr(value, x) for x in getattr(value, "__all__", ())} or {name: value}
        for member in members.values():
            yield member
            if inspect.isclass(member):
                yield from (
                    method
                    for key, method in inspect.getmembers(member, callable)
                    if not key.startswith("_")
                    and inspect.isroutine(method)
                    and is_defined_here(method)
                )


def is_defined_here(value):
    return (getattr(value, "__module__", None) or "").startswith("visitant")


def find_undocumented_parameters(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    definitions = filter(is_defined_here, value.__mro__) if inspect.isclass(value) else [value]
    text = "\n".join(inspect.getdoc(definition) or "" for definition in definitions)
    documented = re.findall(r"\w+", " ".join(ENTRY_PATTERN.findall(text)))
    return [
        name
        for name in inspect.signature(value).parameters
        if name not in ("self", *documented) and not name.startswith("_")
    ]


@pytest.mark.filterwarnings("ignore")  # Importing PyMC warns about its backends.
def test_every_public_parameter_is_documented():
    undocumented = {
        f"{value.__module__}.{value.__qualname__}": names
        for value in list_public_callables()
        if (names := find_undocumented_parameters(value))
    }
    assert undocumented == {}


def test_a_parameter_without_an_entry_is_found():
    def add_numbers(left, right):
        """Add `left` and `right`.

        Parameters
        ----------
        left
            The first term.
        """

    assert find_undocumented_parameters(add_numbers) == ["right"]
