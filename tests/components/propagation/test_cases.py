"""The quality benchmark's cases that use no model, with the default preset."""

import numpy as np
import pytest

from benchmarks.cases import MODEL_FREE_CASES


@pytest.mark.parametrize("check_case", MODEL_FREE_CASES)
def test_synthetic_case_passes(check_case):
    result = check_case(np.random.default_rng(0))
    assert result.passed, result.summary
