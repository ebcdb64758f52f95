# Temporal's dynamic configuration.

# Agents take turns on a task queue, however much one of them has queued.
matching.enableFairness:
  - value: true

# They do so only within a partition, so there is one.
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1

# SQL holds ids of 255 characters, where Temporal's default allows 1,000.
limit.maxIDLength:
  - value: 255
