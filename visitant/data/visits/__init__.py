"""The visit log: its rows, validation, calendar and marketing exposure."""
