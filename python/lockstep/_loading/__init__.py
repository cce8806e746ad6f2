"""Reads a Python data set in data processes, for graphs and for Python ranks."""
