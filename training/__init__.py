"""Trains the small demonstration model: `python -m training.train_demo OUTPUT_DIRECTORY`."""
