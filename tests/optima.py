"""What the best possible attack does to a linear model."""

import torch


def best_pixel_margins(model, images, pixels):
    """(N, classes): how far each class can be put ahead of the prediction with so many pixels."""
    weight = model.weight.detach().double().view(-1, images.shape[1], images[0, 0].numel())
    values = images.double().flatten(2)
    lead = weight[None] - weight[model.predict(images)][:, None]
    now = (lead * (values[:, None] - 128)).sum((2, 3))
    gains = torch.maximum(lead * (255 - values[:, None]), lead * -values[:, None]).sum(2)
    return now + gains.topk(pixels).values.sum(2)
