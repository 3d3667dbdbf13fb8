"""Compares the kernels with NumPy on the device at hand.

_cases   the calls that are compared
_trial   runs a family of them where a bad kernel cannot take the program down
_timing  finds the fastest kernel for each kind of work
_report  `python -m bnnjax check`
"""
