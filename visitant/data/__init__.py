"""Reading and validating visit logs and ad logs."""
