"""The real worker, with failures injected around its activities, and perhaps a planted bug.

It notes each activity that it serves, each failure and each completion in a diary, which outlives it.
"""

import os
import random
import runpy
import sys
from pathlib import Path

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from benchmarks.faults.diary import AFTER, BEFORE, DONE, SERVED, Diary
from benchmarks.faults.plants import PLANTS


class Injecting(Interceptor):
    """The first call of each activity fails before it, and the next one after it. From then on, chance decides."""

    def __init__(self, diary, seed, rate):
        self.diary, self._seed, self._rate = diary, seed, rate

    def intercept_activity(self, next):
        return _Inbound(next, self)

    def moment(self, info):
        self.diary.catch_up()
        for moment in (BEFORE, AFTER):
            if not self.diary.counts[moment][info.activity_type]:
                return moment
        dice = random.Random(f"{self._seed} {info.workflow_id} {info.activity_id} {info.attempt}")
        return dice.choice((BEFORE, AFTER)) if dice.random() < self._rate else None


class _Inbound(ActivityInboundInterceptor):
    def __init__(self, next, injecting):
        super().__init__(next)
        self._injecting = injecting

    async def execute_activity(self, input):
        info = activity.info()
        moment = self._injecting.moment(info)
        result = None if moment == BEFORE else await super().execute_activity(input)
        self._injecting.diary.note(moment or DONE, info.activity_type)
        if moment:
            raise ApplicationError(f"A failure was injected {moment} the activity.", type="Injected")
        return result


def main():
    diary = Diary(Path(os.environ["FAULTS_DIARY"]))
    injecting = Injecting(diary, os.environ["FAULTS_SEED"], float(os.environ["FAULTS_RATE"]))
    for plant in os.environ["FAULTS_PLANTS"].split():
        PLANTS[plant]()
    build = Worker.__init__

    def build_injected(self, client, *, activities=(), interceptors=(), **options):
        for function in activities:
            diary.note(SERVED, activity._Definition.must_from_callable(function).name)
        build(self, client, activities=activities, interceptors=[injecting, *interceptors], **options)

    Worker.__init__ = build_injected
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
