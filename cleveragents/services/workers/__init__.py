"""Running queued plans: workers, their leases, and batches."""
