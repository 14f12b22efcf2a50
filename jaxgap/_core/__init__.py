"""The envelope rule, statuses, inputs, batching and arithmetic."""
