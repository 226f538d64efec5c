"""The ad log: its rows, validation, histories and attribution windows."""
