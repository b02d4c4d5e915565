"""Accuracy beside the published figures, and the search for settings."""
