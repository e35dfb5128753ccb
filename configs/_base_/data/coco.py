data = dict(benchmark="coco", root="data")
