import numpy as np
import pytest

from tests.rooms import ROOM, SQUARE
from tests.solver.scenes import simulate_observation


@pytest.fixture(scope="session")
def tilted():
    return simulate_observation(ROOM)


@pytest.fixture(scope="session")
def square():
    return simulate_observation(SQUARE)


@pytest.fixture(scope="session")
def anechoic():
    return simulate_observation(ROOM._replace(absorption=np.ones(6)))
