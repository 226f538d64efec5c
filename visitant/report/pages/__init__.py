"""Self-contained HTML reports of each result type."""
