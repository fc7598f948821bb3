"""Histograms, and matching one tensor's to another's.

The package has an underscore because `highway_ext.histogram` is the function.
"""
