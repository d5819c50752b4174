import numpy as np
import torch
from torch import Tensor

from treedraft.common.constants import CURVE_DEPTHS, KNEE, SUREST
from treedraft.kernels.dispatch import operation
from treedraft.kernels.tables import Merged, Trees


@operation
def merge_trees(
    drafter_trees: Trees, active: Tensor, calibration: Tensor | None, temperature_bins: Tensor, num_drafters: int
) -> Tensor:
    """Joins each request's trees from the sources whose bits are set in active [B]. Returns `Merged` cells.

    `drafter_trees` has an equal part for each drafter. Nodes with the same tokens on their paths become one, with the
    chance that any of its drafters is right; one that repeats a node counts once, with its highest chance.
    `calibration` [bins, 2 ** drafters, CURVE_SIZE] corrects that chance, by temperature_bins [B] and those drafters.
    """
    stride, width = len(drafter_trees.tokens) // num_drafters, drafter_trees.tokens.shape[1]
    cells = active.new_zeros(len(Merged._fields), len(active), num_drafters * width)
    merged = Merged.of(cells)
    merged.tokens.fill_(-1)
    for request, mask in enumerate(active.tolist()):
        found: dict[tuple[int, int], list[float]] = {}  # by parent and token: index, chance, depth and sources
        for source in (source for source in range(num_drafters) if mask >> source & 1):
            tokens, parents, depths, _, chances = (table[source * stride + request].tolist() for table in drafter_trees)
            indices = {0: -1}
            best: dict[tuple[int, int], float] = {}
            for node in (node for node in range(width) if tokens[node] >= 0):
                key = indices[parents[node]], tokens[node]
                indices[node] = int(found.setdefault(key, [source * width + node, 0, depths[node], 0])[0])
                best[key] = max(best.get(key, 0), chances[node])
            for key, chance in best.items():
                entry = found[key]
                entry[1] += chance * (1 - entry[1])
                entry[3] = int(entry[3]) | 1 << source
        if found:
            table = torch.tensor([(*key, *entry) for key, entry in found.items()], dtype=torch.float64).T
            targets = merged.parents, merged.tokens, None, merged.raw_chances, merged.depths, merged.sources
            for target, column in zip(targets, table, strict=True):
                if target is not None:
                    target[request, table[2].long()] = column.to(target)

    calibrated = merged.raw_chances
    if calibration is not None:
        curve = calibration[temperature_bins[:, None], merged.sources]
        features = curve_features(calibrated.numpy(force=True), merged.depths.numpy(force=True))
        calibrated = (curve * torch.as_tensor(features, device=curve.device)).sum(2).sigmoid()
    merged.chances.copy_(calibrated.where(merged.tokens >= 0, 0))
    return cells


def curve_features(raw_chances: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """[..., CURVE_SIZE], whose dot product with a curve is the calibrated log-odds. The planner fits curves to them."""
    chances = raw_chances.clip(SUREST, 1 - SUREST)
    odds, levels = np.log(chances / (1 - chances)), depths.clip(1, CURVE_DEPTHS)
    slopes = odds.clip(max=0), odds.clip(0, KNEE), (odds - KNEE).clip(min=0)
    return np.stack([*slopes, *(levels == level for level in range(1, CURVE_DEPTHS + 1))], -1)
