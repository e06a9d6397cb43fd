"""A request, and the Plan or Plans that answer it."""
