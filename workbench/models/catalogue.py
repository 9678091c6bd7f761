"""The models that are known by name."""

from typing import NamedTuple

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# As RF-DETR's own predict() does it.
RFDETR_PROCESSING = {"antialias": False, "decoder": "sigmoid", "clip": True, **IMAGENET}


class Entry(NamedTuple):
    loader: str
    reference: str
    family: str
    licence: str
    size: int
    needs: str | None = None  # a package that is not one of our dependencies


CATALOGUE = {
    "rfdetr-nano": Entry("rfdetr", "RFDETRNano", "RF-DETR", "Apache-2.0", 384),
    "rfdetr-small": Entry("rfdetr", "RFDETRSmall", "RF-DETR", "Apache-2.0", 512),
    "rfdetr-medium": Entry("rfdetr", "RFDETRMedium", "RF-DETR", "Apache-2.0", 576),
    "rfdetr-large": Entry("rfdetr", "RFDETRLarge", "RF-DETR", "Apache-2.0", 704),
    "rfdetr-xlarge": Entry("rfdetr", "RFDETRXLarge", "RF-DETR", "PML-1.0", 700, needs="rfdetr_plus"),
    "rfdetr-2xlarge": Entry("rfdetr", "RFDETR2XLarge", "RF-DETR", "PML-1.0", 880, needs="rfdetr_plus"),
    "detr-r50": Entry("transformers", "facebook/detr-resnet-50", "DETR-R50", "Apache-2.0", 480),
}

# transformers' model types: the family's name, and how its own post-processing reads the logits.
TRANSFORMERS_FAMILIES = {
    "detr": ("DETR", "softmax"),
    "yolos": ("YOLOS", "softmax"),
    "rt_detr": ("RT-DETR", "sigmoid"),
    "rt_detr_v2": ("RT-DETRv2", "sigmoid"),
    "d_fine": ("D-FINE", "sigmoid"),
    "lw_detr": ("LW-DETR", "sigmoid"),
    "rf_detr": ("RF-DETR", "sigmoid"),
}
