"""FreiHAND's joints: the wrist, then four for each finger from base to tip, thumb first."""

JOINTS = 21
WRIST = 0
ROOT = 9
"""The base of the middle finger. Predictions are relative to it."""

FINGERS = tuple((WRIST, *range(base, base + 4)) for base in range(1, JOINTS, 4))
"""Each finger's chain of joints, from the wrist."""
