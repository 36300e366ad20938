"""The two forms of an evaluation that is scored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Rows = Mapping[str, Any]
"""What a task's `predict` gave for all samples, by column."""
Answers = dict[str, np.ndarray]
"""The same as arrays that need no model to be scored, and can be joined with another fold's."""
