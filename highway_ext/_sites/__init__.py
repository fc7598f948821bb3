"""Fault, and the protocol by which a layer offers its sites. It imports no family."""
