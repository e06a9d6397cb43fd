"""The saved model: plans and compiled code in one file, and the running of that code in another process."""
