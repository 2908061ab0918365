"""The grid of wall distances that scans and marginal distributions share."""

import numpy as np

# In metres. An inner face can lie behind the array, and the last cell stands for "out of range".
GRID_EDGES = np.concatenate(
    [np.arange(-16, 0) * 0.12, np.arange(200) * 0.03, 6 + np.arange(65) * 0.115]
).astype(np.float32)
DISTANCE_GRID = (GRID_EDGES[1:] + GRID_EDGES[:-1]) / 2
