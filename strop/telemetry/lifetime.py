"""Starting and ending a process's export of spans. Telemetry that is set up wrongly is logged, and stops nothing."""

import logging

from strop.telemetry import settings, spans

log = logging.getLogger(settings.SCOPE)


def start() -> None:
    try:
        if protocol := settings.protocol("TRACES"):
            from strop.telemetry import exporting

            spans.tracer = exporting.Tracer(exporting.span_exporter(protocol))
            log.info("Traces are exported over OTLP (%s).", protocol)
    except Exception as error:  # the SDK raises ValueError, OSError and more for variables that it cannot use
        log.error("Traces are not exported. %s", error)


def stop() -> None:
    tracer, spans.tracer = spans.tracer, None
    if tracer:
        tracer.close()
