"""Drop-in replacements for PyG's layers, and what they share."""
