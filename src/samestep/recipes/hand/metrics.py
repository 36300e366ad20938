"""FreiHAND's scores. Points are (samples, points, 3) in metres, and errors are in millimetres."""

import numpy as np

import samestep

AUC_THRESHOLDS_MM = np.linspace(0, 50, 100)


def align(predicted: np.ndarray, true: np.ndarray, *, reflection: bool) -> np.ndarray:
    """Fit each prediction to its truth by translation, scale and an orthogonal matrix."""
    centre = true.mean(axis=1, keepdims=True)
    predicted = predicted - predicted.mean(axis=1, keepdims=True)
    u, singular, vt = np.linalg.svd(predicted.swapaxes(1, 2) @ (true - centre))
    if not reflection:
        sign = np.sign(np.linalg.det(u @ vt))
        u[:, :, -1] *= sign[:, None]
        singular[:, -1] *= sign
    scale = singular.sum(axis=1) / np.square(predicted).sum(axis=(1, 2)).clip(min=1e-30)
    return scale[:, None, None] * predicted @ (u @ vt) + centre


def auc(errors: np.ndarray) -> float:
    """The area under the share of errors within a threshold, from 0 to 50 mm, as a share."""
    within = np.sort(errors, axis=None).searchsorted(AUC_THRESHOLDS_MM, "right") / errors.size
    return float((within[1:] + within[:-1]).mean() / 2)


def f_scores(predicted: np.ndarray, true: np.ndarray, limits_mm: tuple[int, ...]) -> list[float]:
    """For each limit, the mean F-score of the points that have a neighbour closer than it."""
    tree = samestep.require("scipy.spatial", "hand").KDTree

    def shares(points: np.ndarray, others: np.ndarray) -> np.ndarray:
        nearest = np.stack([tree(b).query(a)[0] for a, b in zip(points, others, strict=True)])
        return (1000 * nearest[..., None] < np.array(limits_mm)).mean(axis=1)

    precision, recall = shares(predicted, true), shares(true, predicted)
    return (2 * precision * recall / (precision + recall).clip(min=1e-30)).mean(axis=0).tolist()


def errors_mm(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """(2, samples): each one's mean error, before and after aligning it, or NaN."""
    finite = np.isfinite(predicted).all((1, 2))
    predicted = np.where(finite[:, None, None], predicted, 0).astype(float)
    true = true.astype(float)
    fits = np.stack([predicted, align(predicted, true, reflection=True)])
    return np.where(finite, 1000 * np.linalg.norm(fits - true, axis=-1).mean(-1), np.nan)


def score_points(predicted: np.ndarray, true: np.ndarray, *, mesh: bool) -> dict[str, float]:
    """Every score for joints or for vertices. Both sides are relative to their own root joint.

    The aligned scores allow reflection, as the published ones do, except for `*_rotation_only_mm`.
    """
    predicted, true = predicted.astype(np.float64), true.astype(np.float64)
    if not np.isfinite(predicted).all():
        return {}
    error, points = ("mpvpe", "vertices") if mesh else ("mpjpe", "joints")
    aligned = align(predicted, true, reflection=True)
    fits = predicted, aligned, align(predicted, true, reflection=False)
    plain_mm, aligned_mm, rotated_mm = (1000 * np.linalg.norm(fit - true, axis=-1) for fit in fits)
    scores = {
        f"{error}_mm": float(plain_mm.mean()),
        f"pa_{error}_mm": float(aligned_mm.mean()),
        f"pa_{error}_rotation_only_mm": float(rotated_mm.mean()),
        f"auc_{points}": auc(plain_mm),
        f"pa_auc_{points}": auc(aligned_mm),
    }
    if mesh:
        scores["f_at_5"], scores["f_at_15"] = f_scores(aligned, true, (5, 15))
    return scores
