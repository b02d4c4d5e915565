"""Prepared graphs: adjacency in both directions, work schedule and visiting order."""
