"""Queries over past plans: line provenance, statistics, estimates and actor ranking."""
