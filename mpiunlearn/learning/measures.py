"""Measures that rare classes do not fool."""

import numpy as np

# scikit-learn refuses what is not finite, but a model that has diverged is measured too.
HUGE = 1e300


def by_class(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Each class's recall, their mean, and the mean AUROC of a class against the rest. Absent classes are left out."""
    from sklearn.metrics import recall_score, roc_auc_score  # a second and 75 MB, which only evaluation needs

    present = np.unique(labels)
    recalls = recall_score(labels, scores.argmax(1), labels=present, average=None)
    values = {f"recall/{label}": float(recall) for label, recall in zip(present, recalls, strict=True)}
    values["balanced_accuracy"] = float(recalls.mean())
    if len(present) > 1:
        finite = np.nan_to_num(scores[:, present].astype(float), nan=HUGE, posinf=HUGE, neginf=-HUGE)
        values["auroc"] = float(roc_auc_score(labels[:, None] == present, finite))
    return values
