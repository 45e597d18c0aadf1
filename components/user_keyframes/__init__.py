"""The images passed as `keyframes`: keyframes, layers and frames exported by an earlier run."""
