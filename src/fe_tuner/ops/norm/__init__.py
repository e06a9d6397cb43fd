"""Group norm, with its epilogue."""
