"""The tools that agents call, their permissions, and the workspace that they act on."""
