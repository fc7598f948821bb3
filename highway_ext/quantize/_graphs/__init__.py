"""The graphs that the quantizer records, stores and runs."""
