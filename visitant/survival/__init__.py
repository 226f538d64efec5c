"""Cox models on ad logs or any frame, with prediction and validation."""

from visitant.survival.calibration import GroupTest, hosmer_lemeshow
from visitant.survival.conversion_fit import ConversionFit, fit_conversions
from visitant.survival.cox_regression.estimates import Estimates
from visitant.survival.cox_regression.fit import CoxFit, CoxWarning, cox
from visitant.survival.cox_regression.product_limit import KaplanMeier, kaplan_meier
from visitant.survival.held_out_check import HeldOutCheck

__all__ = [
    "ConversionFit",
    "CoxFit",
    "CoxWarning",
    "Estimates",
    "GroupTest",
    "HeldOutCheck",
    "KaplanMeier",
    "cox",
    "fit_conversions",
    "hosmer_lemeshow",
    "kaplan_meier",
]
