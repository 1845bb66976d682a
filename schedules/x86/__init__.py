"""CPU algorithms, written over the vector width and the register count."""

from convsmith.schedules.algorithm import Algorithm

from .depthwise import Depthwise
from .direct import Direct
from .first_layer import FirstLayer
from .general import General
from .im2col import Im2col
from .narrow_groups import NarrowGroups
from .pointwise import Pointwise
from .winograd import Winograd

# In order of preference. Each direction's last one accepts every problem and needs the least workspace.
ALGORITHMS: tuple[Algorithm, ...] = (
    Depthwise(),
    NarrowGroups(),
    Pointwise(),
    FirstLayer(),
    Winograd(),
    Direct(),
    Im2col(),
    General(),
)
