"""The linear map from vertices to joints, fitted to the data so that MANO is not needed."""

import numpy as np

# Each ridge penalty equals noise of this size on the vertices, in metres.
_NOISE_LEVELS = (1e-3, 1e-4, 1e-5, 1e-6)


def fit_regressor(vertices: np.ndarray, joints: np.ndarray) -> tuple[np.ndarray, float]:
    """The (21, v) map for (n, v, 3) vertices and (n, 21, 3) joints, and its error in millimetres.

    Rows sum to 1, so the joints move with the mesh. The penalty is chosen, and the error is
    measured, on every fifth sample with a fit to the others. The map is then fitted to all.
    """
    centres = vertices.mean(axis=1, keepdims=True, dtype=np.float64)
    vertices, joints = vertices - centres, joints - centres
    held = np.arange(len(vertices)) % 5 == 0
    fitted = ~held if len(vertices) > 1 else held
    errors = [
        1000 * np.linalg.norm(weights @ vertices[held] - joints[held], axis=-1).mean()
        for weights in _ridge(vertices[fitted], joints[fitted])
    ]
    best = int(np.argmin(errors))
    return _ridge(vertices, joints)[best], float(errors[best])


def _ridge(vertices: np.ndarray, joints: np.ndarray) -> list[np.ndarray]:
    """One map for each noise level."""
    x, y = (points.swapaxes(1, 2).reshape(-1, points.shape[1]) for points in (vertices, joints))
    u, singular, vt = np.linalg.svd(x, full_matrices=False)
    fits = [y.T @ u * (singular / (singular**2 + len(x) * n**2)) @ vt for n in _NOISE_LEVELS]
    # A centred mesh sums to zero, so adding a constant to a row does not change its fit.
    return [fit + (1 - fit.sum(axis=1, keepdims=True)) / x.shape[1] for fit in fits]
