"""The owner scorer: candidate retrieval, pair features and a calibrated softmax."""
