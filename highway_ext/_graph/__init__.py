"""From a model to a graph of known operations. It imports no family."""
