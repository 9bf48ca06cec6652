"""Adapters that format requests and parse response streams for the three wire protocols."""
