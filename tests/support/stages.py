"""Stages in this process, with everything pickled on its way as it would be between machines."""

import pickle

from infer.errors import InferError
from infer.model.pipeline import load_stages
from infer.model.pipeline_stage import PipelineStage
from infer.plugins import Plugins


class Promise:
    value = error = None


class LocalWorkers:
    def __init__(self, count):
        self.stages, self.is_closed = [PipelineStage() for _ in range(count)], False
        self.open_steps, self.most_open_steps = set(), 0

    def __len__(self):
        return len(self.stages)

    def call(self, stage, method, *arguments):
        promise = Promise()
        try:
            values = [self._value(each) if isinstance(each, Promise) else each for each in arguments]
            promise.value = pickle.dumps(getattr(self.stages[stage], method)(*pickle.loads(pickle.dumps(values))))
        except InferError as error:
            promise.error = pickle.dumps(error)
        if (stage, method) == (len(self) - 1, "step"):
            self.open_steps.add(promise)
            self.most_open_steps = max(self.most_open_steps, len(self.open_steps))
        return promise

    def result(self, promise):
        self.open_steps.discard(promise)
        return self._value(promise)

    def close(self):
        self.is_closed = True
        for stage in self.stages:
            stage.close()

    def _value(self, promise):
        if promise.error:
            raise pickle.loads(promise.error)
        return pickle.loads(promise.value)


def in_stages(workers, source, backend="cpu", preset="default", **settings):
    workers = LocalWorkers(workers) if isinstance(workers, int) else workers
    return load_stages(Plugins(), source, backend, None, preset, settings, workers)
