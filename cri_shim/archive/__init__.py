"""Decompression, tar parsing, and extraction of layers into overlayfs format."""
