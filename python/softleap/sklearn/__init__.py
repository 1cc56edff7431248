"""scikit-learn estimators that build their own network, and say which features matter."""

from softleap.sklearn.estimators import SoftleapClassifier, SoftleapRegressor

__all__ = ["SoftleapClassifier", "SoftleapRegressor"]
