"""The observed value of a latent utility: the inverse of an outcome's bounds."""

import numpy as np


def convert_utility_to_outcome(outcome, utility):
    if outcome.kind == "binary":
        return (utility > 0).astype(float)
    if outcome.kind == "count":
        return np.floor(np.exp(utility))
    return outcome.unit * np.sinh(utility if outcome.signed else utility.clip(min=0))
