import pytest
from sklearn.utils.estimator_checks import check_estimator

from modewatch_training.estimators import KFCM, MKSVM, SSLLE, ImmuneSearch, KFCMClassifier

ESTIMATORS = [
    KFCM(),
    KFCMClassifier(),
    KFCMClassifier(supervision="names"),
    SSLLE(),
    MKSVM(),
    ImmuneSearch(cv=2, population=2, generations=1),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_scikit_learn_contract(estimator):
    check_estimator(estimator, on_skip=None)
