"""Which named rule for convolutions suits this CPU, for `lower`. A sweep times the model's own layers instead."""

from workbench.lowering.convolution_forms import CHOICES

# Channels, side and stride in a ResNet at 480 px.
STAGES = ((64, 120, 1), (128, 60, 1), (256, 60, 2), (256, 30, 1))


def measure(threads: int) -> str:
    """One of CHOICES. Resets ExecuTorch's thread pool, so call it in a process of its own."""
    from workbench.lowering import layer_timing  # late, because it imports torch

    layers = [
        layer_timing.Layer((1, channels, side, side), (channels, channels, 3, 3), (stride, stride), (1, 1))
        for channels, side, stride in STAGES
    ]
    forms = {choice: [(layer, layer.form_by_rule(choice)) for layer in layers] for choice in CHOICES}
    seconds = layer_timing.time_forms({trial for trials in forms.values() for trial in trials}, threads)
    return layer_timing.fastest({choice: sum(map(seconds.__getitem__, forms[choice])) for choice in CHOICES})
