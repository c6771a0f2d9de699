"""Code that runs only in a pull worker process."""
