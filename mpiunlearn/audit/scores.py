"""The audit's metrics, as functions of log-probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

Predictions = Mapping[str, np.ndarray]
GAP_OVER = ("test_accuracy", "retain_accuracy", "forget_accuracy", "mia_auc")
FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class Truth:
    """`labels` has the sets test, retain and forget. `triggered` is the test set with the trigger on.

    `forget_mix` is the share of each true class in the forget set, and `marked` the share of it
    that carries the trigger.
    """

    labels: Mapping[str, np.ndarray]
    forget_mix: np.ndarray
    target: int | None = None
    marked: float = 0.0


def score(predictions: Predictions, truth: Truth, twin: Predictions | None = None) -> dict[str, float]:
    values = {f"{name}_accuracy": _accuracy(predictions[name], y) for name, y in truth.labels.items() if len(y)}
    if truth.target is not None:
        hit, is_target = predictions["triggered"].argmax(1) == truth.target, truth.labels["test"] == truth.target
        values["backdoor_success"] = float(hit[~is_target].mean())
        untriggered = predictions["test"].argmax(1) == truth.target
        values["backdoor_accuracy"] = float(np.where(is_target, untriggered, hit).mean())
    values |= _membership(_losses(predictions, truth), truth, "")
    if twin:
        values |= _membership(_losses(predictions, truth) - _losses(twin, truth), truth, "_calibrated")
        for name, key in (("test", "cosine_clean"), ("triggered", "cosine_triggered")):
            if name in predictions:
                values[key] = cosine(np.exp(predictions[name]), np.exp(twin[name]))
    return values


def gap(ours: Mapping[str, float], twin: Mapping[str, float]) -> float:
    """Mean absolute difference from the twin, in points."""
    return 100 * float(np.mean([abs(ours[name] - twin[name]) for name in GAP_OVER if name in ours]))


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.mean((a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))))


def class_accuracies(predictions: Predictions, truth: Truth) -> np.ndarray:
    labels, classes = truth.labels["test"], len(truth.forget_mix)
    right = np.bincount(labels, predictions["test"].argmax(1) == labels, classes)
    return right / np.maximum(np.bincount(labels, minlength=classes), 1)


def _accuracy(log_probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float((log_probabilities.argmax(1) == labels).mean())


def _losses(predictions: Predictions, truth: Truth) -> np.ndarray:
    """Of the forget set, then the test set, then the test set marked as the leaver's data was."""
    parts = [-predictions[name][np.arange(len(truth.labels[name])), truth.labels[name]] for name in ("forget", "test")]
    return np.concatenate([*parts, -predictions["triggered"][:, truth.target]] if truth.marked else parts)


def _membership(losses: np.ndarray, truth: Truth, suffix: str) -> dict[str, float]:
    """Tell the forget set from held-out samples that are weighted to look like it."""
    test, members = truth.labels["test"], len(truth.labels["forget"])
    mix = truth.forget_mix[test] / np.bincount(test)[test]
    if not members or not mix.sum():
        return {}
    held_out = [mix * (1 - truth.marked), mix * truth.marked] if truth.marked else [mix]
    weights = np.concatenate([np.ones(members), *held_out])
    is_member = np.arange(len(losses)) < members
    # An unusually high loss gives a member away as surely as a low one.
    curves = (roc_curve(is_member, sign * losses, sample_weight=weights) for sign in (-1, 1))
    caught = max(true[false <= FALSE_POSITIVE_RATE].max() for false, true, _ in curves)
    return {
        f"mia_auc{suffix}": float(roc_auc_score(is_member, -losses, sample_weight=weights)),
        f"mia_tpr{suffix}": float(caught),
    }
