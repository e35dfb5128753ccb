"""`RunConfig`: the validated, immutable settings of a run. docs/training.md describes each key."""

import copy
import json
import logging
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict, get_args, is_typeddict

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    field_validator,
)

from mmfsod.config.components import KeyPath, UnknownKey, find_unknown_arguments
from mmfsod.config.migration import drop_ignored_settings
from mmfsod.config.values import (
    TUPLES_KEY,
    ConfigValues,
    apply_overrides,
    list_tuple_keys,
    restore_tuples,
    suggest_key,
)
from mmfsod.errors import UserError

# MMDetection's top-level keys that mmfsod does not read, and the keys that have their purpose.
UNSUPPORTED_KEY_HINTS = {
    "train_cfg": "schedule",
    "val_cfg": "val_interval",
    "val_dataloader": "val_interval and data",
    "val_evaluator": "val_interval and val_metric",
    "test_cfg": "model.test_cfg",
    "test_dataloader": "data and test_size",
    "test_evaluator": "data",
    "resume": "--resume",
    "visualizer": "vis_backends",
    "train_dataloader": "batch and train_pipeline",
    "test_pipeline": "test_size",
    "default_hooks": "log_every, checkpoint_every, keep_last and custom_hooks",
    "randomness": "train_seed",
}
# Version 0.1.0 stored keys with these names like any other unknown key, and ignored them.
FORMERLY_IGNORED_KEYS = ("auto_scale_lr", "val_interval", "val_metric", "keep_last")
logger = logging.getLogger(__name__)


def _describe_as(requirement: str) -> WrapValidator:
    """Return a validator that replaces the messages of the preceding constraints with `requirement`."""

    def validate_value(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(requirement) from error

    return WrapValidator(validate_value)


PositiveInt = Annotated[int, Field(ge=1), _describe_as("it must be a whole number from 1 up")]
NonNegativeInt = Annotated[int, Field(ge=0), _describe_as("it must be a whole number from 0 up")]
Fraction = Annotated[float, Field(gt=0, le=1), _describe_as("it must be above 0 and at most 1")]
Milestones = Annotated[list[int] | Literal["cosine"], _describe_as("give a list of steps, or 'cosine'")]
EMPTY_AS_NONE = BeforeValidator(lambda value: value or None)
NONE_AS_EMPTY_LIST = BeforeValidator(lambda value: value or [])
DICT_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)


class FrozenConfig(BaseModel):
    """The base class of `RunConfig` and its sections."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class BatchConfig(FrozenConfig):
    """Images per optimizer step over all devices, images per forward pass, and loader processes per rank."""

    total: PositiveInt = 16
    per_device: PositiveInt = 2
    workers: NonNegativeInt | None = None


class ScheduleConfig(FrozenConfig):
    """The learning rate schedule, in optimizer steps."""

    steps: PositiveInt
    warmup: NonNegativeInt = 0
    warmup_factor: Fraction = 0.001
    milestones: Milestones = []
    gamma: float = 0.1


class OffsetsConfig(FrozenConfig):
    """The proposals and the number of images on which PDC's offset statistics are measured."""

    min_iou: Fraction = 0.7
    images: PositiveInt = 500


class InheritConfig(FrozenConfig):
    """Whether fine-tuning copies the base model's class weights, and which modules it reinitializes."""

    classes: bool = True
    reset: list[str] = []


class ShotsConfig(FrozenConfig):
    """The K-shot training set. `k` is None if `fit` trains on all boxes."""

    k: int | None = 10
    seed: int | None = None
    lists: str | None = None
    one_box_per_image: bool = False


class FeatureCacheConfig(FrozenConfig):
    """The on-disk cache of a frozen backbone's feature maps."""

    max_gb: float = 20
    mirror: bool = False


class RoICacheConfig(FrozenConfig):
    """The in-memory cache of frozen RoI features."""

    max_gb: float = 6


class CustomImportsConfig(FrozenConfig):
    """The modules that register a user's components."""

    imports: list[str] | str | None = None
    allow_failed_imports: bool = False

    @property
    def names(self) -> list[str]:
        return [self.imports] if isinstance(self.imports, str) else self.imports or []


class AutoScaleLRConfig(FrozenConfig):
    """Scaling of the learning rate by `batch.total / base_batch_size`."""

    enable: bool = False
    base_batch_size: PositiveInt | None = None  # `resolve_config` sets the `batch.total` before overrides.


class ImageSize(TypedDict):
    """The arguments of `ResizeTo` at test time, in pixels."""

    long_side: PositiveInt
    short_side: NotRequired[PositiveInt | None]
    multiple: NotRequired[PositiveInt | None]


class RunConfig(FrozenConfig):
    """The settings of one training stage, after inheritance, tables and overrides.

    `model`, `train_pipeline`, `optim_wrapper`, hooks and backends are mmengine dicts. Do not modify them:
    derive a new config with `replace`. A field with a default can be added without a migration.
    """

    recipe: str
    stage: Literal["base", "finetune"] = "base"
    work_dir: str | None = None
    train_seed: NonNegativeInt = 0
    precision: Literal["auto", "amp", "float32"] = "auto"
    model: ConfigValues
    # The arguments of `load_benchmark`, or None if the caller supplies the labels, as `fit` does.
    data: Annotated[ConfigValues | None, EMPTY_AS_NONE, PlainSerializer(lambda data: data or {})]
    pretraining: str | None = None
    train_pipeline: list[ConfigValues]
    test_size: ImageSize
    tile_size: PositiveInt | None = None  # In image pixels. Only `fit` trains on tiles.
    optim_wrapper: ConfigValues
    batch: BatchConfig = BatchConfig()
    schedule: ScheduleConfig
    param_scheduler: Annotated[list[ConfigValues] | None, DICT_AS_LIST] = None
    auto_scale_lr: Annotated[AutoScaleLRConfig | None, EMPTY_AS_NONE] = None
    load_from: str | None = None
    use_difficult: bool = True
    drop_images_with_novel: bool = False
    feature_cache: Annotated[FeatureCacheConfig | None, EMPTY_AS_NONE] = None
    roi_cache: Annotated[RoICacheConfig | None, EMPTY_AS_NONE] = None
    offsets: OffsetsConfig = OffsetsConfig()
    score_thr: float = 0.5

    base_recipe: str | None = None
    base_model: str | None = None
    base_checksum: str | None = None  # Of `base_model` or `load_from`. Set by `train`.
    inherit: InheritConfig = InheritConfig()
    shots: ShotsConfig = ShotsConfig()

    log_every: PositiveInt = 50
    checkpoint_every: PositiveInt = 500
    val_interval: PositiveInt | None = None
    val_metric: str | None = None
    keep_last: NonNegativeInt | None = None
    vis_backends: Annotated[list[ConfigValues], NONE_AS_EMPTY_LIST] = []
    custom_hooks: Annotated[list[ConfigValues], NONE_AS_EMPTY_LIST] = []
    custom_imports: Annotated[CustomImportsConfig | None, EMPTY_AS_NONE] = None
    plugin_checksums: dict[str, str] | None = None  # Set by `train`.
    allow_plugin_changes: bool = False

    @field_validator("optim_wrapper")
    @classmethod
    def _reject_accumulative_counts(cls, optim_wrapper: ConfigValues) -> ConfigValues:
        if "accumulative_counts" in optim_wrapper:
            raise UserError(
                "Leave out accumulative_counts: accumulation follows from batch.total and per_device."
            )
        return optim_wrapper

    @property
    def split(self) -> int | None:
        """The benchmark's base/novel split, if it has several."""
        return self.data.get("split") if self.data else None

    @classmethod
    def from_dict(cls, values: ConfigValues) -> Self:
        """Validate `values`, which hold no tables. Objects that JSON lacks, such as paths, become strings.

        Raises:
            UserError: A key is unknown or missing, or a value is invalid.
        """
        values = restore_tuples(json.loads(json.dumps(values, default=str)), list_tuple_keys(values))
        validate_keys(values)
        return _validate_values(cls, values)

    def to_dict(self) -> ConfigValues:
        """Return a deep copy of the settings as nested dicts."""
        return self.model_dump()

    def to_json_data(self) -> ConfigValues:
        """Return the content of a run's config.json, which `decode_stored_config` reads."""
        return self.to_dict() | {TUPLES_KEY: list_tuple_keys(self.to_dict())}

    def replace(self, overrides: Mapping[str, Any]) -> Self:
        """Return a validated copy with `overrides`, which maps dotted keys to values."""
        return self.from_dict(apply_overrides(self.to_dict(), overrides))


def decode_stored_config(content: ConfigValues) -> ConfigValues:
    """Return the config values for the content of a run's config.json."""
    values = {key: value for key, value in content.items() if key != TUPLES_KEY}
    if TUPLES_KEY in content:
        return restore_tuples(values, content[TUPLES_KEY])
    # Version 0.1.0 wrote no TUPLES_KEY, and stored the settings that it ignored.
    if isinstance(values.get("model"), dict):
        values["model"] = drop_ignored_settings(values["model"])
    values = {key: value for key, value in values.items() if key not in FORMERLY_IGNORED_KEYS}
    return drop_unknown_keys(values | ({"base_model": None} if values.get("stage") == "base" else {}))


def validate_test_size(test_size: Any) -> None:
    """Raise `UserError` unless `test_size` is a valid `ImageSize`."""
    validate_keys({"test_size": test_size})
    _validate_values(ImageSize, test_size, ("test_size",))


def parse_custom_imports(custom_imports: Any) -> CustomImportsConfig:
    """Validate this section alone: its modules must be imported before the types of the others are known."""
    validate_keys({"custom_imports": custom_imports})
    return _validate_values(CustomImportsConfig, custom_imports, ("custom_imports",))


def validate_keys(values: ConfigValues) -> None:
    """Raise `UserError` for the first unknown key in `values`, which may be a subset of a config."""
    for path, valid_keys in _find_unknown_keys(values):
        key, hint = ".".join(map(str, path)), suggest_key(str(path[-1]), valid_keys)
        if key in UNSUPPORTED_KEY_HINTS:
            raise UserError(
                f"The config sets {key}, which mmfsod does not read. Use {UNSUPPORTED_KEY_HINTS[key]}."
            )
        if len(path) == 1:
            hint += " If it is a helper variable of a config file, start its name with an underscore."
        raise UserError(f"Unknown config key {key}. {hint}")


def drop_unknown_keys(values: ConfigValues) -> ConfigValues:
    """Return a copy of the stored `values` without their unknown keys, which had no effect on the run."""
    result = copy.deepcopy(values)
    for path, _ in _find_unknown_keys(values):
        logger.debug("Ignoring the stored key %s.", ".".join(map(str, path)))
        del reduce(getitem, path[:-1], result)[path[-1]]  # type: ignore[arg-type]
    return result


def _find_unknown_keys(values: ConfigValues) -> Iterator[UnknownKey]:
    yield from _find_unknown_fields(RunConfig, values, ())
    yield from find_unknown_arguments(values)


def _find_unknown_fields(annotation: Any, node: Any, path: KeyPath) -> Iterator[UnknownKey]:
    for section in (annotation, *get_args(annotation)) if isinstance(node, dict) else ():
        if is_typeddict(section):
            fields = section.__annotations__
        elif isinstance(section, type) and issubclass(section, BaseModel):
            fields = {name: field.annotation for name, field in section.model_fields.items()}
        else:
            continue
        for key, value in node.items():
            if key in fields:
                yield from _find_unknown_fields(fields[key], value, (*path, key))
            else:
                yield UnknownKey((*path, key), list(fields))


def _validate_values(annotation: Any, values: Any, path: KeyPath = ()) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(values)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, (*path, *details["loc"])))
        if details["type"] == "missing":
            hint = "" if "." in key else " Inherit a recipe: _base_ = 'mmfsod::htrpn_r18_voc'."
            raise UserError(f"The config has no {key!r}.{hint}") from error
        requirement = details["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise UserError(f"{key} is {details['input']!r:.200}; {requirement}.") from error
