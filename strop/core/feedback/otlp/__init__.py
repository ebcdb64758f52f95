"""OpenTelemetry's GenAI spans and evaluation events, as runs and feedback."""
