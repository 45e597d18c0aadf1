"""Job execution: settings, inputs, models, resume state and outputs."""
