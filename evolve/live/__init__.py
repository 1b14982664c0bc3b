"""A caller's live function or model: captured as tasks, and given its kernels. Only this package imports torch."""
