"""Events in long files: from a table of their times to a timeline."""
