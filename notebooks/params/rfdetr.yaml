# The published table: six RF-DETR sizes under two runtimes, on the first 50 images of COCO val2017.
models: [rfdetr-nano, rfdetr-small, rfdetr-medium, rfdetr-large, rfdetr-xlarge, rfdetr-2xlarge]
runtimes: [onnxruntime, executorch]
data: coco-val2017
images: 50
time_budget: 20
