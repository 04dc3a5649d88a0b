"""Logistic regression's loss and gradient, compiled. ``fitting.softmax`` says what they return."""
