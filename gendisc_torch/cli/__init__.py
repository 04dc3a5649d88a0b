"""What the ``gendisc`` command does. Its arguments are read by the module ``gendisc``, which loads nothing heavy."""
