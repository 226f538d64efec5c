"""Figures and reports of the dissertations' studies."""
