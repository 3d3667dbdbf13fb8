"""Random crops of the photographs that scikit-image and scikit-learn ship, for ImageNet models."""

import numpy as np

# No photograph is in both. "china" and "flower" are scikit-learn's.
TRAIN = ("astronaut", "coffee", "china", "brick", "coins", "immunohistochemistry")
TEST = ("chelsea", "rocket", "flower", "stereo_motorcycle", "camera", "grass")

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read(name: str) -> np.ndarray:
    """RGB bytes, [height, width, 3]."""
    from skimage import data
    from sklearn.datasets import load_sample_image

    if name in ("china", "flower"):
        return load_sample_image(f"{name}.jpg")
    pixels = getattr(data, name)()
    pixels = pixels[0] if isinstance(pixels, tuple) else pixels  # the left view of a stereo pair
    return pixels if pixels.ndim == 3 else np.stack([pixels] * 3, axis=-1)


def crops(names: tuple[str, ...], count: int, side: int = 224) -> np.ndarray:
    """Normalized squares, [count, side, side, 3], from each photograph in turn."""
    from PIL import Image

    rng = np.random.default_rng(0)
    photographs = [Image.fromarray(read(name)) for name in names]
    squares = []
    for index in range(count):
        photograph = photographs[index % len(names)]
        size = rng.uniform(0.4, 1) * min(photograph.size)
        left, top = (rng.uniform(0, extent - size) for extent in photograph.size)
        squares.append(photograph.resize((side, side), box=(left, top, left + size, top + size)))
    return (np.stack(squares).astype(np.float32) / 255 - MEAN) / STD
