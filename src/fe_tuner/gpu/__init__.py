"""The only code that imports cudnn or cupy. Importing the loader imports neither."""
