# The defaults of mmfsod.config.schema.RunConfig, for config files to read and edit through `_base_`.
stage = "base"
work_dir = None
train_seed = 0
precision = "auto"
batch = dict(total=16, per_device=2, workers=None)
schedule = dict(steps=None, warmup=0, warmup_factor=0.001, milestones=[], gamma=0.1)
load_from = None
use_difficult = True
drop_images_with_novel = False
feature_cache = None
roi_cache = None
offsets = dict(min_iou=0.7, images=500)
score_thr = 0.5

base_recipe = None
base_model = None
inherit = dict(classes=True, reset=[])
shots = dict(k=10, seed=None, lists=None, one_box_per_image=False)

log_every = 50
checkpoint_every = 500
val_interval = None
val_metric = None
keep_last = None
vis_backends = []
custom_hooks = []
