"""The decoder and its layers. They name logical axes, and know neither the mesh nor the presets."""
