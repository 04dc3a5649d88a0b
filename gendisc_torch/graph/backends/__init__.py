"""Loopy belief propagation, once for each kind of device."""
