"""Images as the report embeds them."""

from __future__ import annotations

import base64
import io

from PIL import Image
from torch import Tensor


def as_png(image: Tensor) -> str:
    """An image (C, H, W) as base64. Without three channels, its last one in grey."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image[-1]
    file = io.BytesIO()
    Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().cpu().numpy()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
