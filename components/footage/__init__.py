"""The source video as the engine reads it: validated frames at the processing resolution, shots and letterboxes."""
