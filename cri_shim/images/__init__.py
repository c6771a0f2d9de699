"""The image store, puller, importer, signature policy and pull workers."""
