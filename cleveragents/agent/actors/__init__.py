"""Actors other than a single model: fixed steps, graphs and external agents."""
