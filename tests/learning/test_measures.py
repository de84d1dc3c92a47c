import numpy as np
import pytest

from mpiunlearn.learning.tasks.classification import by_class

pytestmark = pytest.mark.filterwarnings("error")


def test_by_hand_with_a_tie_and_an_absent_class():
    scores = np.array([[3, 0, 1], [2, 5, 2], [2, 0, 4], [0, 0, -np.inf]])
    found = by_class(scores, np.array([0, 0, 2, 2]))
    assert found == {"recall/0": 0.5, "recall/2": 0.5, "balanced_accuracy": 0.5, "auroc": (3.5 / 4 + 2 / 4) / 2}


def test_one_class_has_no_auroc_and_a_diverged_model_is_at_chance():
    assert by_class(np.eye(2), np.array([1, 1])) == {"recall/1": 0.5, "balanced_accuracy": 0.5}
    assert by_class(np.full((4, 2), np.nan), np.array([0, 1, 0, 1]))["auroc"] == 0.5


def test_few_samples_of_many_classes_cause_no_warning():
    assert by_class(np.eye(100)[:40], np.arange(40))["auroc"] == 1
