"""Evaluation of a visit model on identified visits whose ids are masked."""
