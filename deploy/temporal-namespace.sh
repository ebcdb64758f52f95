#!/bin/sh
# Make the namespace TEMPORAL_NAMESPACE, unless it is there. Temporal opens its port a while before it can.
set -eu

for _ in $(seq 60); do
    temporal operator namespace describe --namespace "$TEMPORAL_NAMESPACE" >/dev/null 2>&1 && exit 0
    temporal operator namespace create --namespace "$TEMPORAL_NAMESPACE" --retention 720h || sleep 2
done
echo "Temporal at $TEMPORAL_ADDRESS did not make the namespace $TEMPORAL_NAMESPACE." >&2
exit 1
