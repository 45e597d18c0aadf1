"""GoP planning, keyframe generation and motion-compensated prediction."""
