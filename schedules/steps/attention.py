"""The algorithm for attention: its knobs and its default. `attention_nest` has the loops."""

import math

from tvm.tirx import PrimFunc

from convsmith.core.elements import SUM_BYTES
from convsmith.core.sizes import typical, typical_shape
from convsmith.graph.attention import Attention
from convsmith.schedules.algorithm import Config, Features, Job, Knobs
from convsmith.schedules.blocks import Tile, even_share
from convsmith.schedules.cpu.costs import Costs, waste
from convsmith.schedules.sizes import ceil_div, lanes_over

from .algorithm import StepAlgorithm
from .attention_nest import AttentionNest
from .integer_attention import IntegerAttentionNest
from .matmul import product_cycles, register_conflict, tile_registers, tile_rows

QUERIES = (16, 32, 64, 128, 256, 512)


class Tiles(StepAlgorithm):
    name = "attention"
    operations = (Attention,)

    def knobs(self, job: Job) -> Knobs:
        return {
            "pixels": tuple(range(2, 15)),
            "vectors": (1, 2, 3, 4),
            "queries": QUERIES,
            "keys": (48, 96, 192, 384) if job.step.operation.products == "float32" else (96,),
        }

    def default(self, job: Job) -> Config:
        vectors = min(
            job.target.registers // 8, ceil_div(typical(job.step.results[0].shape[-2]), job.target.lanes)
        )
        # A task copies all the keys and values, which weighs twice as much beside faster products.
        queries = 256 if job.step.operation.products == "float32" else 512
        return {"pixels": tile_rows(job, vectors, 60), "vectors": vectors, "queries": queries, "keys": 96}

    def conflict(self, job: Job, config: Config) -> str | None:
        return register_conflict(job, config)

    def features(self, job: Job, config: Config) -> Features:
        *batch, queries, channels = typical_shape(job.step.results[0].shape)
        (depth, keys), heads = typical_shape(job.step.inputs[1].shape[-2:]), math.prod(batch)
        tile = Tile(config["pixels"], config["vectors"], lanes_over(queries, job.target.lanes))
        width, height = (
            even_share(queries, config["queries"], tile.channels),
            even_share(keys, config["keys"], tile.pixels),
        )
        block = product_cycles(job, tile, height, queries, depth) + product_cycles(
            job, tile, channels, queries, height
        )
        row, blocks, runs = (depth + channels) * SUM_BYTES, ceil_div(keys, height), ceil_div(queries, width)
        return Costs(
            cycles=heads * blocks * block,
            near_bytes=height * (row + tile.channels * SUM_BYTES) + tile.channels * row,
            task_bytes=(width + height) * row,
            l2_traffic=heads * blocks * queries * row,
            far_traffic=heads * (queries + runs * keys) * row,
            copies=heads * (queries + runs * keys) * row,
            accumulators=tile.pixels * tile.vectors,
            registers=tile_registers(config),
            steps=min(depth, height),
            tails=waste((queries, tile.channels), (keys, height), (channels, tile.pixels)),
            tasks=heads * ceil_div(queries, tile.channels),
        ).features(job, 2 * heads * queries * keys * (depth + channels))

    def function(self, job: Job, config: Config) -> PrimFunc:
        kind = AttentionNest if job.step.operation.products == "float32" else IntegerAttentionNest
        return kind(job, config).nest.function()
