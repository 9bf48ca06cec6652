"""Definitions: their schemas, lookup, loading and storage."""
