"""Layer norm and RMS norm over the last dimension, in both passes."""
