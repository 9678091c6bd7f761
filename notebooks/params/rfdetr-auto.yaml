# Which RF-DETR, at which input size, gives the most at ten frames a second on this machine?
models: [rfdetr-nano@auto, rfdetr-small@auto]
runtimes: [onnxruntime, executorch]
min_fps: 10
data: coco-val2017
images: 200
