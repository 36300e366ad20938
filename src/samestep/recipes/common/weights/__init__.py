"""Weights from elsewhere: another run, a model hub, or an original program."""
