"""Engines that fit the visit model, behind the `Engine` protocol."""
