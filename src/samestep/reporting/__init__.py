"""What the user sees of a run: the terminal, the table of runs and the report."""
