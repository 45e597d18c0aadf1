"""`propagate` and `plan`: their configuration, and the stages that they connect."""
