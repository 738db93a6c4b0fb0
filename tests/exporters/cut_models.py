"""PyTorch modules whose exports hold a cut."""

import itertools
import warnings

import torch


class Suppression(torch.autograd.Function):
    """The numbers of the boxes that survive, best first."""

    @staticmethod
    def forward(_, boxes, scores):
        kept, areas = [], (boxes[:, 2:] - boxes[:, :2]).prod(1)
        for box in scores.argsort(descending=True).tolist():
            low = torch.maximum(boxes[box, :2], boxes[kept, :2])
            high = torch.minimum(boxes[box, 2:], boxes[kept, 2:])
            shared = (high - low).clamp(min=0).prod(1)
            if not (shared / (areas[box] + areas[kept] - shared) > 0.2).any():
                kept.append(box)
        return torch.tensor(kept, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        def constant(value):
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Unsqueeze", boxes, constant([0]))
        scores = graph.op("Unsqueeze", scores, constant([0, 1]))
        chosen = graph.op("NonMaxSuppression", boxes, scores, constant([2**62]), constant([0.2]))
        return graph.op("Gather", chosen, constant(2), axis_i=1)


def aligned(features, boxes):
    """RoiAlign to 2 x 2 bins of one sample each."""
    low, high = boxes[:, :2], boxes[:, 2:]
    shares = torch.tensor([(x, y) for y, x in itertools.product((0.25, 0.75), repeat=2)])
    places = low[:, None] + shares * (high - low)[:, None]
    grid = 2 * places / torch.tensor(features.shape[:1:-1]) - 1
    samples = torch.nn.functional.grid_sample(
        features, grid[None], padding_mode="border", align_corners=False
    )
    return samples[0].transpose(0, 1).unflatten(2, (2, 2))


class Alignment(torch.autograd.Function):
    """Only for the export."""

    @staticmethod
    def forward(_, features, boxes, images):
        return features.new_zeros(boxes.shape[0], features.shape[1], 2, 2)

    @staticmethod
    def symbolic(graph, *operands):
        bins = {"output_height_i": 2, "output_width_i": 2, "sampling_ratio_i": 1}
        return graph.op("RoiAlign", *operands, **bins)


class Detector(torch.nn.Module):
    """Two stages: proposals pass a threshold and suppression, and a head reads their regions."""

    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Conv2d(3, 6, 3, stride=2, padding=1)
        self.proposer, self.head = torch.nn.Conv2d(6, 5, 1), torch.nn.Linear(24, 3)

    def forward(self, image):
        features = self.backbone(image).tanh()
        proposals = self.proposer(features).flatten(2)[0].T.sigmoid()
        proposals = proposals[proposals[:, 4] > proposals[:, 4].mean()]
        corners, scores = 6 * proposals[:, :2], proposals[:, 4]
        boxes = torch.cat([corners, corners + 2 * proposals[:, 2:4]], 1)
        kept = Suppression.apply(boxes, scores)
        if torch.onnx.is_in_onnx_export():
            regions = Alignment.apply(features, boxes[kept], torch.zeros_like(kept))
        else:
            regions = aligned(features, boxes[kept])
        return self.head(regions.flatten(1)) * scores[kept, None], boxes[kept], kept


class Longest(torch.nn.Module):
    """Cuts a padded batch to its longest sequence, and masks the rest."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mix = torch.nn.Embedding(20, 8), torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, tokens, lengths):
        longest = lengths.max()
        mask = torch.arange(longest)[None] < lengths[:, None]
        h = self.embedding(tokens[:, : longest.long()])
        scores = (self.mix(h) @ h.transpose(1, 2)).masked_fill(~mask[:, None], -1e9)
        return self.head((scores.softmax(-1) @ h).mean(1))


def exported(model, path, inputs, outputs, axes=None, **settings):
    """`inputs` are examples by name. By default their first axes are open."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes or {name: {0: "batch"} for name in inputs},
            do_constant_folding=False,
            opset_version=17,
            dynamo=False,
            **settings,
        )
    return path


def detector(folder):
    torch.manual_seed(0)
    model, image = Detector(), {"image": torch.randn(1, 3, 16, 16)}
    axes = {"image": {2: "height", 3: "width"}}
    return model, exported(model, folder / "m.onnx", image, ["classes", "boxes", "kept"], axes)


def sequences(longest, dtype=torch.int64):
    lengths = torch.tensor([longest, 2, longest - 1], dtype=dtype)
    return {"tokens": torch.randint(20, (3, 12)), "lengths": lengths}
