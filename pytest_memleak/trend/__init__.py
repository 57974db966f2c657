"""Fit a trace and judge it. Pure functions of arrays: no torch, no pytest, no clock."""
