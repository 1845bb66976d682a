"""CPU algorithms for the steps of a network that are no convolutions."""

from convsmith.schedules.algorithm import Algorithm

from .attention import Tiles
from .elementwise import Counting, Elementwise, Gathering
from .matmul import Panels
from .pool import Windows
from .recurrence import Rounds
from .reduction import TwoLevels
from .serial import Scanning, Scattering, Selection

ALGORITHMS: tuple[Algorithm, ...] = (
    *(Elementwise(), Gathering(), Counting(), TwoLevels(), Windows(), Panels(), Tiles()),
    *(Rounds(), Scanning(), Scattering(), Selection()),
)
