"""The two papers' methods as scikit-learn estimators."""

from modewatch_training.estimators.immune import ImmuneSearch
from modewatch_training.estimators.kfcm import KFCM, KFCMClassifier
from modewatch_training.estimators.mksvm import MKSVM
from modewatch_training.estimators.sslle import SSLLE

__all__ = ["KFCM", "MKSVM", "SSLLE", "ImmuneSearch", "KFCMClassifier"]
