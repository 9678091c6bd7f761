"""A public path of `lowering.convolution_choice`."""

from workbench.lowering.convolution_choice import CHOICES, measure

__all__ = ["CHOICES", "measure"]
