"""Resolving an action, and creating or amending its plan."""
