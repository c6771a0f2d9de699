"""The snapshotter, layer formats, the layer store, fix-up layers and overlay mounts."""
