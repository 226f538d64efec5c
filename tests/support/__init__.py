"""Simulated logs, table builders and statistics that several test modules share."""
