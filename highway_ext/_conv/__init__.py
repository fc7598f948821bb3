"""The instrumentable convolution, and the gradients of any convolution."""
