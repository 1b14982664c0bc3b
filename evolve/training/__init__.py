"""Train a forecaster, and run one from a folder. Only `grpo`, `local` and `loading` need the `train` extra."""
