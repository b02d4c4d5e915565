"""The run folder: what training stores, and how it is read again."""
