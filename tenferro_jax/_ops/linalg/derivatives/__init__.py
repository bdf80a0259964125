"""Derivatives of the decompositions, which are exact or NaN. `primitives.py` is the way in."""
