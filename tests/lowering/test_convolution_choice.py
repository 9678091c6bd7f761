import subprocess
import sys

import pytest

from workbench.lowering.convolution_choice import CHOICES, fastest


@pytest.mark.parametrize(
    ("seconds", "choice"),
    [
        ((1, 0.98, 0.97, 0.96), "direct"),
        ((1, 0.7, 0.69, 0.8), "winograd"),
        ((1, 0.7, 0.5, 0.49), "winograd-all"),
        ((1, 0.7, 0.5, 0.4), "matmul"),
        ((1, 2, 3, 4), "direct"),
    ],
)
def test_a_larger_file_has_to_win_clearly(seconds, choice):
    assert fastest(dict(zip(CHOICES, seconds, strict=True))) == choice


def test_imports_without_torch_and_measures_on_the_host():
    script = (
        "import sys; from workbench.lowering import convolution_choice;"
        "print('torch' in sys.modules, convolution_choice.measure(1))"
    )
    imported, choice = subprocess.check_output([sys.executable, "-c", script], text=True).split()[-2:]
    assert imported == "False"
    assert choice in CHOICES
