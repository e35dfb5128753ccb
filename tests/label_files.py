"""Label files in each format, written without the package's own writers."""

import json

from PIL import Image

SIZE = (200, 100)
CLASSES = ["cat", "dög"]
BOXES = [("cat", 10, 20, 50, 80), ("dög", 100.5, 0, 200, 40.25)]


def write_files(root, files):
    """Write `files` below `root`. A value is text, bytes, JSON data, or an image size."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", content).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return root


def make_voc(boxes=BOXES, name="a.jpg", size=SIZE):
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for label, x1, y1, x2, y2 in boxes
    )
    head = f"<filename>{name}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{head}\n{objects}</annotation>\n"


def make_yolo(boxes=BOXES):
    w, h = SIZE
    return "".join(
        f"{CLASSES.index(label)} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
        for label, x1, y1, x2, y2 in boxes
    )


def make_coco(boxes=BOXES, name="a.jpg", size=SIZE):
    ids = {"dög": 7, "cat": 0}
    return {
        "images": [{"id": 0, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [
            {"id": index, "image_id": 0, "category_id": ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, (label, x1, y1, x2, y2) in enumerate(boxes)
        ],
        "categories": [{"id": index, "name": label} for label, index in ids.items()],
    }


def make_labelme(boxes=BOXES, name="a.jpg"):
    shapes = [
        {"label": label, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle", "group_id": None}
        for label, x1, y1, x2, y2 in boxes
    ]
    return {"shapes": shapes, "imagePath": name, "imageWidth": SIZE[0], "imageHeight": SIZE[1]}


def make_cvat(boxes=BOXES, name="a.jpg", shapes="", subset="default"):
    shapes += "".join(
        f'<box label="{label}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
        for label, x1, y1, x2, y2 in boxes
    )
    image = f'<image name="{name}" subset="{subset}" width="{SIZE[0]}" height="{SIZE[1]}">{shapes}</image>'
    return f"<annotations>\n<version>1.1</version>{image}</annotations>\n"


def make_region(**value):
    return {"original_width": SIZE[0], "original_height": SIZE[1], "value": value}


def make_label_studio(boxes=BOXES, name="a.jpg", regions=()):
    x, y = 100 / SIZE[0], 100 / SIZE[1]
    results = [
        make_region(x=x1 * x, y=y1 * y, width=(x2 - x1) * x, height=(y2 - y1) * y, rectanglelabels=[label])
        for label, x1, y1, x2, y2 in boxes
    ]
    data = {"image": f"/data/upload/1/0a1b2c3d-{name}"}
    return [{"id": 1, "annotations": [{"result": [*results, *regions]}], "data": data}]


def make_multi_image_coco(boxes_by_name):
    """Return one COCO file of several images."""
    content = make_coco([]) | {"images": []}
    for image_id, (name, boxes) in enumerate(boxes_by_name.items()):
        single = make_coco(boxes, name)
        content["images"].append(single["images"][0] | {"id": image_id})
        content["annotations"] += [entry | {"image_id": image_id} for entry in single["annotations"]]
    return content


def get_boxes(record):
    return [(box.label, *(round(value, 4) for value in box.xyxy)) for box in record.boxes]
