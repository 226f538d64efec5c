"""The two dissertations' tables and figures, reproduced with replications."""
