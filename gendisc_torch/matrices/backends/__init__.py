"""The passes over a matrix, once for each kind of device."""
