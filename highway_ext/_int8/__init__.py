"""Convolution of 8-bit integers, and the layers that go with it."""
