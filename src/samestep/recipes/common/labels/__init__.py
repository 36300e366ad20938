"""What a model says of a file: one class, several, a quantity, or when each class occurs."""
