"""Tables from files and frames, their typed columns, and atomic writes."""
