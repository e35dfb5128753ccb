"""The published archives of each benchmark, and their destinations under the data root."""

from typing import NamedTuple

from mmfsod.data.benchmarks.coco import IMAGE_DIRECTORIES, TEST_LABELS, TEST_LISTS, TRAINING_LABELS


class Archive(NamedTuple):
    """One published archive."""

    title: str
    url: str
    target: str  # Relative to the data root. The archive has a directory of the same name.
    layouts: list[list[str]]  # The archive is installed if all paths of any layout exist.
    md5: str | None = None

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


class DatasetSource(NamedTuple):
    """The archives of a data set, and the directories that `import_dataset` can link from a local copy."""

    archives: tuple[Archive, ...]
    directory_name: str  # Relative to the data root.
    child_paths: tuple[str, ...]  # Linkable paths, relative to `directory_name`.
    sibling_paths: tuple[str, ...]  # Linkable paths, relative to the data root.


VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
FSRW_URL = "https://github.com/bingykang/Fewshot_Detection"
# The bucket behind images.cocodataset.org, at the address that has a valid certificate.
COCO_IMAGES_URL = "https://s3.amazonaws.com/images.cocodataset.org/zips"


def get_voc_source(with_2012: bool) -> DatasetSource:
    """Return VOC 2007's archives and, if `with_2012`, those of VOC 2012 and the official shot lists."""
    archives = [
        Archive(
            "VOC 2007 trainval",
            f"{VOC_URL}/voc2007/VOCtrainval_06-Nov-2007.tar",
            "VOCdevkit/VOC2007",
            [["VOCdevkit/VOC2007/ImageSets/Main/trainval.txt"]],
            "c52e279531787c972589f7e41ab4ae64",
        ),
        Archive(
            "VOC 2007 test",
            f"{VOC_URL}/voc2007/VOCtest_06-Nov-2007.tar",
            "VOCdevkit/VOC2007",
            [["VOCdevkit/VOC2007/ImageSets/Main/test.txt"]],
            "b6e924de25625d8de591ea690078ad9f",
        ),
    ]
    if with_2012:  # The official shot lists include VOC 2012 images.
        archives += [
            Archive(
                "VOC 2012 trainval",
                f"{VOC_URL}/voc2012/VOCtrainval_11-May-2012.tar",
                "VOCdevkit/VOC2012",
                [["VOCdevkit/VOC2012/ImageSets/Main/trainval.txt"]],
                "6cd6e144f989b92b3379bac3b3de84fd",
            ),
            Archive(
                "VOC shot lists",
                f"{FSRW_URL}/archive/ddfd3fdc8bc5a9a2ca956cad6a5ed07a4660bdb6.tar.gz",
                "vocsplit",
                [["vocsplit"], ["VOCdevkit/vocsplit"], ["few_shot_ann/voc"]],
            ),
        ]
    child_paths = ("VOC2007", "VOC2012", "vocsplit")
    return DatasetSource(tuple(archives), "VOCdevkit", child_paths, ("vocsplit", "few_shot_ann/voc"))


def get_coco_source() -> DatasetSource:
    """Return the archives of COCO's few-shot labels and 2014 images."""
    shot_file = "full_box_10shot_person_trainval.json"
    tfa = [TRAINING_LABELS[0], TEST_LABELS[0], f"cocosplit/{shot_file}"]
    mmfewshot = [TRAINING_LABELS[1], TEST_LABELS[1], f"few_shot_ann/coco/benchmark_10shot/{shot_file}"]
    archives = [
        Archive(
            "COCO few-shot labels and shots",
            "https://download.openmmlab.com/mmfewshot/few_shot_ann/coco.tar.gz",
            "few_shot_ann/coco",
            [tfa, [f"coco/{path}" for path in tfa], mmfewshot],
        )
    ]
    for subset in ("train2014", "val2014"):
        alternatives = [[subset], ["trainval2014"], ["train2017", "val2017"]]
        roots, url = ("coco", "coco/images"), f"{COCO_IMAGES_URL}/{subset}.zip"
        layouts = [[f"{root}/{name}" for name in names] for root in roots for names in alternatives]
        archives.append(Archive(f"COCO {subset} images", url, f"coco/{subset}", layouts))
    child_paths = (*IMAGE_DIRECTORIES, "images", "annotations", "cocosplit", *TEST_LISTS)
    return DatasetSource(tuple(archives), "coco", child_paths, ("cocosplit", "few_shot_ann/coco"))
