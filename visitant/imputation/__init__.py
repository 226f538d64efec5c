"""Owners of anonymous visits, anonymity and the customer count, after the hierarchical fit."""
