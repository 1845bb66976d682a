"""Runs in a worker: the XGBoost model that all problems and hand-written algorithms of a run share."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

from tvm.s_tir import meta_schedule as ms

from convsmith.schedules.algorithm import Algorithm

from .space import KnobFeatures

FAILED = 1e9  # seconds, as MetaSchedule spells a failure
STALE_SHARE = 0.04  # of new samples, at which the model is trained again


class Model:
    def __init__(self, extractor: Any) -> None:
        self.extractor, self._trained_on = extractor, 0
        self.samples = collections.Counter[Algorithm]()
        self.xgboost = ms.cost_model.XGBModel(
            extractor=extractor,
            config=ms.cost_model.xgb_model.XGBConfig(max_depth=6, eta=0.3, nthread=1),
            num_warmup_samples=8,
            early_stopping_rounds=8,
        )

    def learn(
        self, context: Any, schedules: Sequence[Any], seconds: Sequence[float | None], *, train: bool
    ) -> None:
        """Training starts from scratch on all samples, so it waits until enough of them are new."""
        size = self.xgboost.data_size + len(schedules)
        train = train and size - self._trained_on >= STALE_SHARE * size
        self.xgboost.last_train_size = 0 if train else 1 << 30  # which its own rule takes for up to date
        candidates = [ms.MeasureCandidate(sch, []) for sch in schedules]
        self.xgboost.update(
            context, candidates, [ms.runner.RunnerResult([each or FAILED], None) for each in seconds]
        )
        self._trained_on = size if train else self._trained_on


@functools.cache
def shared_model() -> Model:
    return Model(KnobFeatures())
