"""Model providers, which all implement the `Provider` protocol."""
