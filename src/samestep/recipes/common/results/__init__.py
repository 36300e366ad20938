"""What is made of an evaluation: scores with intervals, tables and pictures."""
