"""The fitted visit model: summaries, scoring, saving and loading."""
