"""The public functions that reach the backend. They import it late, since Inductor takes seconds to load."""
