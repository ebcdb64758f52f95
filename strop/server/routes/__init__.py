"""The API's routes, one module for each subject. `strop.server.roles` says who may call each.

applications    routing, intake, otlp
owners          registering, control, talking, watching
readers         reading, measures, browsing, exports, explaining, histories, audit
operators       workspace, tokens, keeping, health, metrics
"""
