"""How whole groups are laid side by side in a vector's lanes."""

from dataclasses import dataclass

from tvm import tirx

from convsmith.ops.geometry import Geometry
from convsmith.ops.stages import Expr
from convsmith.schedules.sizes import ceil_div, divisor_at_most, power_of_two_at_least


@dataclass(frozen=True)
class GroupLanes:
    """Each vector holds the outputs of `together` groups, and a sweep is `sweep` neighbouring vectors.

    Where the groups don't come out even, the last vector steps back and repeats some of the one before.
    That costs no more than a masked one would, and needs neither masks nor code of its own.
    """

    geometry: Geometry
    together: int
    sweep: int

    @staticmethod
    def of(shape: Geometry, lanes: int, depth: int, sweep: int) -> "GroupLanes":
        together = min(shape.groups, max(1, lanes // max(shape.inputs // depth, shape.outputs)))
        return GroupLanes(shape, together, divisor_at_most(ceil_div(shape.groups, together), sweep))

    @property
    def used(self) -> int:
        return self.together * self.geometry.outputs

    @property
    def width(self) -> int:
        return power_of_two_at_least(self.used)

    @property
    def vectors(self) -> int:
        return ceil_div(self.geometry.groups, self.together)

    @property
    def sweeps(self) -> int:
        return self.vectors // self.sweep

    @property
    def sweep_groups(self) -> int:
        return min(self.sweep * self.together, self.geometry.groups)

    @property
    def sweep_inputs(self) -> int:
        return self.sweep_groups * self.geometry.inputs

    def first_group(self, sweep: Expr) -> Expr:
        return tirx.min(sweep * self.sweep_groups, self.geometry.groups - self.sweep_groups)

    def group_in_sweep(self, vector: Expr, lane: Expr) -> Expr:
        """Unused lanes repeat the last group."""
        first = tirx.min(vector * self.together, self.sweep_groups - self.together)
        return first + tirx.min(lane // self.geometry.outputs, self.together - 1)

    def output(self, vector: Expr, lane: Expr) -> Expr:
        """The lane's output channel, counted from the sweep's first."""
        return self.group_in_sweep(vector, 0) * self.geometry.outputs + tirx.min(lane, self.used - 1)

    def is_first_to_hold(self, sweep: Expr, vector: Expr, lane: Expr) -> list[Expr]:
        """False on the lanes that repeat an earlier vector's."""
        if self.geometry.groups % self.together == 0:
            return []
        group = self.group_in_sweep(vector, lane)
        return [group >= vector * self.together, self.first_group(sweep) + group >= sweep * self.sweep_groups]
