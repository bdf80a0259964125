"""From structures to the steps that an op takes. Nothing here sees a value.

A sweep changes its bonds' sizes at every step, but seldom their sectors. So which blocks meet is
worked out from the keys alone, and kept. New sizes then cost a few operations on whole arrays.
"""
