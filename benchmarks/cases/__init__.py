"""Image quality cases: small inputs with a known expected result and a pass threshold.

The function `check_NAME` implements the case NAME. It takes a random generator and any options of `propagate`.
Those in CLIP_CASES also take the clip directory. Pixel differences are in 8-bit levels.
"""

from .content import check_fast_square, check_revealed, check_subtitles, check_thin_bar, check_zoom_in
from .illumination import check_fading_flash, check_letterbox, check_pan_seams, check_pan_streaks, check_sunset
from .motion_failures import check_fence_parallax, check_static_overlay, check_talking_mouth, check_whip_pan
from .structure import check_green_screen, check_line_art, check_prompt_fade, check_straight_lines, check_two_looks
from .subject import check_subject

MODEL_FREE_CASES = (
    *(check_green_screen, check_two_looks, check_prompt_fade, check_fading_flash, check_sunset),
    *(check_fast_square, check_thin_bar, check_subtitles, check_zoom_in),
    *(check_talking_mouth, check_fence_parallax, check_static_overlay, check_whip_pan),
)
DEMO_MODEL_CASES = check_pan_seams, check_pan_streaks, check_letterbox
CLIP_CASES = check_line_art, check_straight_lines, check_subject, check_revealed
