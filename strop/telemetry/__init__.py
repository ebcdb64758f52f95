"""Spans, metrics and logs. The OpenTelemetry SDK is imported only if something is to be exported."""
