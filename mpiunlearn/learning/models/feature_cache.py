"""A frozen body's features of public samples, which ranks work out together through the user's cache folder.

Nobody waits for anybody: each takes the blocks in an order of its own, and computes those that are not there yet.
"""

import contextlib
import hashlib
import uuid
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mpiunlearn.learning.models.body import Body
from mpiunlearn.learning.models.compiler import cache_folder
from mpiunlearn.learning.models.features import Progress
from mpiunlearn.learning.samples import Samples

BLOCK = 16


def public_features(body: Body, samples: Samples, progress: Progress) -> Tensor:
    folder, blocks = cache_folder() / "features" / body.fingerprint().hex()[:32], {}
    for start in np.random.default_rng().permutation(range(0, len(samples), BLOCK)):
        block = samples[np.arange(start, min(start + BLOCK, len(samples)))]
        file = folder / f"{hashlib.sha256(block.x.contiguous().numpy().data).hexdigest()}.npy"
        try:
            blocks[start] = np.load(file)
        except (OSError, ValueError, EOFError):
            _, rows = body.features(block)
            blocks[start] = rows.numpy(force=True)
            _offer(file, blocks[start])
        progress(min(len(blocks) * BLOCK, len(samples)), len(samples))
    return torch.tensor(np.concatenate([blocks[start] for start in sorted(blocks)]), device=body.recipe.device)


def _offer(file: Path, features: np.ndarray) -> None:
    """A cache that cannot be written costs only time."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        np.save(draft := file.with_stem(uuid.uuid4().hex), features)
        draft.replace(file)
