# What every reduced-scale recipe changes: VOC2007 alone, small images, and fewer proposals and RoIs.
data = dict(years=[2007])
model = dict(
    rpn_head=dict(anchor_generator=dict(scales=[4])),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=128)),
        rpn_proposal=dict(nms_pre=300, max_per_img=300),
        rcnn=dict(sampler=dict(num=64)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=150)),
)
test_size = dict(long_side=426, short_side=256)
# One pass of 8 x 64 RoIs is a contrastive set as large as FSCE's 2 x 256.
batch = dict(total=8, per_device=8)
schedule = dict(milestones="cosine")
shots = dict(seed=0)
_resize = dict(type="ResizeTo", long_side=426, short_side=[224, 256])
