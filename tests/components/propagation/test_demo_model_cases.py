"""The quality benchmark's cases that run the demonstration model, with the default preset."""

import numpy as np
import pytest

from benchmarks.cases import DEMO_MODEL_CASES


@pytest.mark.parametrize("check_case", DEMO_MODEL_CASES)
def test_demo_model_case_passes(check_case):
    result = check_case(np.random.default_rng(0))
    assert result.passed, result.summary
