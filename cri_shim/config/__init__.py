"""The configuration's sections, and loading, reloading and printing them."""
