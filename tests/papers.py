"""The papers' formulas as loops over Python numbers, to test the tensor code against."""

import math


def contrastive_term(i, embeddings, labels, temperature):
    """HTRPN Eq. 5, which is also PDC Eq. 6."""
    unit = [[value / math.hypot(*z) for value in z] for z in embeddings]
    similarity = [math.exp(sum(a * b for a, b in zip(unit[i], z, strict=True)) / temperature) for z in unit]
    denominator = sum(similarity[k] for k in range(len(unit)) if k != i)
    positives = [j for j in range(len(unit)) if j != i and labels[j] == labels[i]]
    return (
        -sum(math.log(similarity[j] / denominator) for j in positives) / len(positives) if positives else 0.0
    )


def contrastive_loss(embeddings, labels, temperature, ious=None, phi=0.0):
    """HTRPN Eq. 3 and 4 with g = 1. Without `ious`, PDC Eq. 5."""
    total = 0.0
    for i in range(len(labels)):
        weight = 1 if ious is None or ious[i] >= phi else 0
        total += weight * contrastive_term(i, embeddings, labels, temperature)
    return total / len(labels)


def released_contrastive_loss(embeddings, labels, temperature, ious, phi):
    """FSCE's released normalizers: the label's count, then the mean over the rows that pass the gate."""
    terms = [
        contrastive_term(i, embeddings, labels, temperature) * (labels.count(label) - 1) / labels.count(label)
        for i, label in enumerate(labels)
        if ious[i] >= phi
    ]
    return sum(terms) / len(terms) if terms else 0.0


def softmax(logits):
    return [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]


def cross_entropy(logits, labels):
    return -sum(math.log(softmax(row)[label]) for row, label in zip(logits, labels, strict=True)) / len(
        labels
    )


def to_cxcywh(box):
    x1, y1, x2, y2 = box
    return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1


def offset(proposal, gt_box):
    """PDC section III-B: (b_ik - b_i) / s_i."""
    (px, py, pw, ph), (x, y, w, h) = to_cxcywh(proposal), to_cxcywh(gt_box)
    return [(px - x) / w, (py - y) / h, (pw - w) / w, (ph - h) / h]


def regression_error(predicted, box, gt_box, stds=(1, 1, 1, 1)):
    """The L1 distance from Faster R-CNN's regression target."""
    (x, y, w, h), (tx, ty, tw, th) = to_cxcywh(box), to_cxcywh(gt_box)
    target = (tx - x) / w, (ty - y) / h, math.log(tw / w), math.log(th / h)
    return sum(abs(p - t / std) for p, t, std in zip(predicted, target, stds, strict=True))


def iou(a, b):
    overlap = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap)
